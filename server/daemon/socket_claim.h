#ifndef EMA_SERVER_DAEMON_SOCKET_CLAIM_H_
#define EMA_SERVER_DAEMON_SOCKET_CLAIM_H_

#include <memory>

#include "absl/status/statusor.h"
#include "common/os/memfd.h"
#include "common/protocol/address.h"

namespace ema {

// The sole right to listen at a Unix address. gRPC unlinks whatever socket it finds there, so a
// second daemon would otherwise steal the address without a word. The claim is a lock that the
// kernel drops with the process, so a daemon that was killed never blocks the next.
class SocketClaim {
 public:
  // Removes the sockets of a dead daemon. ALREADY_EXISTS if a live process has the address.
  static absl::StatusOr<std::unique_ptr<SocketClaim>> Take(const Address& address);

  // Removes the sockets.
  ~SocketClaim();

 private:
  SocketClaim(Address address, Fd lock) : address_(std::move(address)), lock_(std::move(lock)) {}

  const Address address_;
  const Fd lock_;
};

}  // namespace ema

#endif  // EMA_SERVER_DAEMON_SOCKET_CLAIM_H_
