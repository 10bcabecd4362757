#ifndef EMA_TESTS_FUZZ_FUZZED_DAEMON_H_
#define EMA_TESTS_FUZZ_FUZZED_DAEMON_H_

#include <google/protobuf/stubs/logging.h>
#include <sys/socket.h>

#include <array>
#include <memory>

#include "server/log/log.h"
#include "server/rpc/connections/connections.h"
#include "tests/fuzz/fuzz.h"

namespace ema {

// The daemon behind its sockets, with one client on the fd socket for as long as this object lives.
// It then checks that all the memory came back.
class FuzzedDaemon {
 public:
  static constexpr int64_t kBudgetBytes = 1 << 20;

  explicit FuzzedDaemon(const Access& access = {}) : connections(SharedRegistry(), access) {
    std::array<int, 2> ends{};
    Require(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends.data()) == 0, "there is a socket");
    client = Fd(ends[0]);
    connection = connections.Open(Fd(ends[1]));
  }

  ~FuzzedDaemon() {
    connections.Close(connection->id());
    connection.reset();
    client = Fd();
    for (const auto& entry : registry.All()) registry.Delete(entry.first).IgnoreError();
    // The registry's own thread may hold a model for a moment longer.
    for (const Stopwatch waited; !registry.devices().budget().Reserve(kBudgetBytes).ok();) {
      Require(waited.Seconds() < 10, "the memory comes back");
    }
  }

  Registry& registry = SharedRegistry();
  Connections connections;
  Fd client;
  std::shared_ptr<Connection> connection;

 private:
  // Its threads are too slow to start for each input.
  static Registry& SharedRegistry() {
    static Registry* const registry = [] {
      StartLog(LogLevel::kError, LogFormat::kText);
      google::protobuf::SetLogHandler(nullptr);
      return new Registry(*new Devices("cpu", 1, nullptr, kBudgetBytes));
    }();
    return *registry;
  }
};

}  // namespace ema

#endif  // EMA_TESTS_FUZZ_FUZZED_DAEMON_H_
