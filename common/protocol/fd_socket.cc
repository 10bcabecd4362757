#include "common/protocol/fd_socket.h"

#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cerrno>
#include <cstring>

#include "common/base/status.h"
#include "common/os/process_limits.h"

namespace ema {
namespace {

// A version takes the most of both: a byte for each tensor's rule, and a descriptor for each track.
constexpr size_t kMaxPacketBytes = 65536;
constexpr size_t kMaxFds = 80;

struct alignas(cmsghdr) ControlSpace {
  std::array<char, CMSG_SPACE(kMaxFds * sizeof(int))> bytes{};
};

// Makes a socket and calls bind or connect on it.
absl::StatusOr<Fd> OpenAt(const std::string& path, int (*join)(int, const sockaddr*, socklen_t),
                          absl::string_view action) {
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  if (path.size() >= sizeof(address.sun_path)) return InvalidError(path, " is too long a path");
  path.copy(address.sun_path, path.size());
  Fd fd(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!fd.valid() || join(fd.get(), reinterpret_cast<sockaddr*>(&address), sizeof(address)) != 0) {
    return ErrnoError(absl::StrCat(action, " ", path));
  }
  return fd;
}

absl::Status AsUnavailable(const absl::Status& status) {
  return absl::UnavailableError(status.message());
}

}  // namespace

absl::StatusOr<Fd> ListenForPackets(const std::string& path) {
  EMA_ASSIGN_OR_RETURN(Fd fd, OpenAt(path, bind, "cannot bind"));
  if (listen(fd.get(), SOMAXCONN) != 0) return ErrnoError(absl::StrCat("cannot listen on ", path));
  return fd;
}

absl::StatusOr<Fd> ConnectForPackets(const std::string& path) {
  absl::StatusOr<Fd> fd = OpenAt(path, connect, "cannot connect to");
  if (!fd.ok()) return AsUnavailable(fd.status());
  return fd;
}

bool IsListening(const std::string& path) {
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  path.copy(address.sun_path, sizeof(address.sun_path) - 1);
  const Fd fd(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  // A listener of another type, or one with a full queue, answers with an error of its own.
  return connect(fd.get(), reinterpret_cast<sockaddr*>(&address), sizeof(address)) == 0 ||
         errno == EPROTOTYPE || errno == EAGAIN;
}

absl::Status SendPacket(const Fd& socket, const std::string& bytes, std::span<const int> fds) {
  if (fds.size() > kMaxFds) return InvalidError("a packet takes ", kMaxFds, " descriptors");
  iovec data{const_cast<char*>(bytes.data()), bytes.size()};
  msghdr message{};
  message.msg_iov = &data;
  message.msg_iovlen = 1;
  ControlSpace control;
  if (!fds.empty()) {
    message.msg_control = control.bytes.data();
    message.msg_controllen = CMSG_SPACE(fds.size_bytes());
    cmsghdr* header = CMSG_FIRSTHDR(&message);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    header->cmsg_len = CMSG_LEN(fds.size_bytes());
    std::memcpy(CMSG_DATA(header), fds.data(), fds.size_bytes());
  }
  if (sendmsg(socket.get(), &message, MSG_NOSIGNAL | MSG_DONTWAIT) < 0) {
    return AsUnavailable(ErrnoError("cannot write to the fd socket"));
  }
  return absl::OkStatus();
}

absl::StatusOr<Packet> ReceivePacket(const Fd& socket) {
  Packet packet;
  packet.bytes.resize(kMaxPacketBytes);
  iovec data{packet.bytes.data(), packet.bytes.size()};
  ControlSpace control;
  msghdr message{};
  message.msg_iov = &data;
  message.msg_iovlen = 1;
  message.msg_control = control.bytes.data();
  message.msg_controllen = control.bytes.size();
  const ssize_t size = recvmsg(socket.get(), &message, MSG_CMSG_CLOEXEC | MSG_DONTWAIT);
  if (size < 0) return AsUnavailable(ErrnoError("cannot read from the fd socket"));

  // Own the descriptors first, so that every error below closes them.
  for (cmsghdr* header = CMSG_FIRSTHDR(&message); header != nullptr;
       header = CMSG_NXTHDR(&message, header)) {
    if (header->cmsg_level != SOL_SOCKET || header->cmsg_type != SCM_RIGHTS) continue;
    for (size_t at = 0; at + CMSG_LEN(sizeof(int)) <= header->cmsg_len; at += sizeof(int)) {
      int fd = -1;
      std::memcpy(&fd, CMSG_DATA(header) + at, sizeof(fd));
      packet.fds.emplace_back(fd);
    }
  }
  if (size == 0) return absl::UnavailableError("the fd socket was closed");
  if ((message.msg_flags & MSG_TRUNC) != 0) {
    return InvalidError("a packet is over ", kMaxPacketBytes, " bytes");
  }
  if ((message.msg_flags & MSG_CTRUNC) != 0) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "a packet has over ", kMaxFds, " descriptors, or this process has too many files open; ",
        LimitBehind(EMFILE)));
  }
  packet.bytes.resize(size);
  return packet;
}

}  // namespace ema
