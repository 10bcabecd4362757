// Unix sockets whose packets carry file descriptors.

#ifndef EMA_COMMON_PROTOCOL_FD_SOCKET_H_
#define EMA_COMMON_PROTOCOL_FD_SOCKET_H_

#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "common/os/memfd.h"

namespace ema {

struct Packet {
  std::string bytes;
  std::vector<Fd> fds;
};

// No call here blocks. Wait with poll() before accepting or receiving.
absl::StatusOr<Fd> ListenForPackets(const std::string& path);
absl::StatusOr<Fd> ConnectForPackets(const std::string& path);

// Whether a process accepts connections of any type at `path`.
bool IsListening(const std::string& path);

// `bytes` is not empty. Both return UNAVAILABLE when the peer is gone.
absl::Status SendPacket(const Fd& socket, const std::string& bytes, std::span<const int> fds = {});
absl::StatusOr<Packet> ReceivePacket(const Fd& socket);

}  // namespace ema

#endif  // EMA_COMMON_PROTOCOL_FD_SOCKET_H_
