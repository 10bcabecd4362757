// The input is the packets of one client of the fd socket. The bits of a record's kind say which
// descriptors come with it. With the top bit of the first, the daemon asks for a token.

#include <fcntl.h>
#include <sys/mman.h>

#include "common/protocol/fd_socket.h"
#include "ema/v1/fd_socket.pb.h"
#include "server/rpc/connections/fd_server.h"
#include "tests/fuzz/fuzzed_daemon.h"

namespace ema {
namespace {

// As in seeds.py.
constexpr const char* kToken = "the-full-token-for-fuzzing";
constexpr const char* kReadToken = "the-read-token-for-fuzzing";

const Access& WithTokens() {
  static const Access access = [] {
    unsetenv("EMA_SIDECAR_TOKEN_FILE");
    unsetenv("EMA_SIDECAR_READ_TOKEN_FILE");
    setenv("EMA_SIDECAR_TOKEN", kToken, 1);
    setenv("EMA_SIDECAR_READ_TOKEN", kReadToken, 1);
    return Access::Load({}, {.path = "unused"}).value();
  }();
  return access;
}

std::vector<int> DescriptorsFor(uint8_t kind) {
  static const std::array<Fd, 4> files = {
      CreateMemfd("sealed", 4096).value(), CreateMemfd("short", 4).value(),
      Fd(memfd_create("unsealed", 0)), Fd(open("/dev/null", O_RDONLY))};
  std::vector<int> fds;
  for (size_t i = 0; i < files.size(); ++i) {
    if ((kind >> i & 1) != 0) fds.push_back(files[i].get());
  }
  return fds;
}

void Fuzz(const std::vector<Record>& packets) {
  const bool guarded = !packets.empty() && packets.front().kind >= 0x80;
  FuzzedDaemon daemon(guarded ? WithTokens() : Access());
  bool may_share = !guarded;
  bool may_hold = !guarded;
  for (const auto& [kind, bytes] : packets) {
    if (bytes.empty()) continue;
    may_share |= bytes.find(kToken) != std::string::npos;
    may_hold |= may_share || bytes.find(kReadToken) != std::string::npos;
    Require(SendPacket(daemon.client, bytes, DescriptorsFor(kind)).ok(), "the packet is sent");
    Require(AnswerPacket(*daemon.connection, daemon.connections), "the connection stays open");
    const absl::StatusOr<Packet> answer = ReceivePacket(daemon.client);
    if (!answer.ok()) continue;  // A withdrawal need not have one.
    v1::FdResponse response;
    Require(response.ParseFromString(answer->bytes), "the answer can be parsed");
    Require(may_share || !response.has_offered(), "an offer needs the full token");
    Require(may_hold || !response.has_held(), "a hold needs a token");
    RequireClear(
        {static_cast<absl::StatusCode>(response.refused().code()), response.refused().message()});
  }
}

}  // namespace
}  // namespace ema

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  ema::Fuzz(ema::RecordsOf(data, size));
  return 0;
}
