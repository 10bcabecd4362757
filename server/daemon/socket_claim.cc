#include "server/daemon/socket_claim.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <utility>

#include "common/base/status.h"
#include "common/protocol/fd_socket.h"

namespace ema {
namespace {

absl::Status RemoveDeadSocket(const std::string& path) {
  struct stat info{};
  if (lstat(path.c_str(), &info) != 0) return absl::OkStatus();
  if (!S_ISSOCK(info.st_mode)) return InvalidError(path, " exists and is not a socket");
  if (IsListening(path)) {
    return absl::AlreadyExistsError(absl::StrCat("another process is already listening on ", path));
  }
  if (unlink(path.c_str()) != 0) return ErrnoError(absl::StrCat("cannot remove ", path));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<SocketClaim>> SocketClaim::Take(const Address& address) {
  EMA_RETURN_IF_ERROR(CreateFolder(std::filesystem::path(address.path).parent_path()));
  // The file is never removed: two daemons could then each lock a different one.
  const std::string path = address.path + ".lock";
  Fd lock(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, S_IRUSR | S_IWUSR));
  if (!lock.valid()) return ErrnoError(absl::StrCat("cannot open ", path));
  if (flock(lock.get(), LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK) return ErrnoError(absl::StrCat("cannot lock ", path));
    return absl::AlreadyExistsError(
        absl::StrCat("another emad is already listening on ", address.text));
  }
  EMA_RETURN_IF_ERROR(RemoveDeadSocket(address.path));
  EMA_RETURN_IF_ERROR(RemoveDeadSocket(address.fd_socket_path()));
  return std::unique_ptr<SocketClaim>(new SocketClaim(address, std::move(lock)));
}

SocketClaim::~SocketClaim() {
  unlink(address_.path.c_str());
  unlink(address_.fd_socket_path().c_str());
}

}  // namespace ema
