// Where the daemon listens and keeps its files.

#ifndef EMA_COMMON_PROTOCOL_ADDRESS_H_
#define EMA_COMMON_PROTOCOL_ADDRESS_H_

#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace ema {

struct Address {
  std::string text;  // "unix:PATH" with an absolute path, or "HOST:PORT".
  std::string path;  // Of a Unix socket. Empty for TCP.
  std::string host;  // Empty for a Unix socket.
  // Nobody chose it, so it is in the user's private folder and a trainer may start a daemon there.
  bool is_default = false;

  bool is_local() const { return !path.empty(); }
  std::string fd_socket_path() const { return path + ".fd"; }
  // gRPC reads an address as a URI, so a path's odd characters are escaped.
  std::string grpc_target() const;
};

// What follows "unix:", if `text` is an address of that form.
std::optional<std::string> SocketPathIn(const std::string& text);

// Parses `text`. If that is empty, it takes $EMA_SIDECAR_ADDRESS, and failing that the default
// socket, whose folder it creates.
absl::StatusOr<Address> ResolveAddress(const std::string& text);

// $EMA_SIDECAR_STATE_DIR, or a folder for this machine, job and address under the user's state
// folder. Port 0 is another address each time, and so gets another folder.
std::string DefaultStateDir(const Address& address);

// Where a daemon that has no terminal writes its log: in the state folder, which this creates, or
// beside its socket if that folder cannot be written.
std::string PrepareLogFile(const std::string& state_dir, const Address& address);

// Creates `path` and its parents. What it creates is private to the user.
absl::Status CreateFolder(const std::string& path);

// emad's exit code when another process has its address.
inline constexpr int kAddressInUseExit = 3;

}  // namespace ema

#endif  // EMA_COMMON_PROTOCOL_ADDRESS_H_
