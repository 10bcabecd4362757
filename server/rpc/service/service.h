#ifndef EMA_SERVER_RPC_SERVICE_SERVICE_H_
#define EMA_SERVER_RPC_SERVICE_SERVICE_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "common/protocol/address.h"
#include "server/core/model/registry.h"
#include "server/rpc/connections/connections.h"
#include "server/rpc/connections/daemon_hooks.h"
#include "server/storage/checkpoint/checkpointer.h"

namespace ema {

// Serves ema.v1, grpc.health.v1 and reflection.
class GrpcServer {
 public:
  // The server stops with its owner, and its memory stays until the process ends.
  struct Stopper {
    void operator()(GrpcServer* server) const { server->Stop(); }
  };
  using Running = std::unique_ptr<GrpcServer, Stopper>;

  // The references outlive the result. ALREADY_EXISTS if the address cannot be bound.
  static absl::StatusOr<Running> Start(const Address& address, Registry& registry,
                                       Connections& connections, Checkpointer& checkpointer,
                                       DaemonHooks hooks);
  virtual ~GrpcServer() = default;

  // Until this is called, health is NOT_SERVING and every call of ema.v1 is UNAVAILABLE.
  virtual void BeginServing() = 0;

  // With the port that was chosen, if port 0 was asked for.
  virtual std::string address() const = 0;

  // The calls of ema.v1 that have begun, or nothing while one is under way.
  virtual std::optional<uint64_t> CallsIfQuiet() const = 0;

 private:
  // Ends every call, and returns once no handler runs.
  virtual void Stop() = 0;
};

}  // namespace ema

#endif  // EMA_SERVER_RPC_SERVICE_SERVICE_H_
