// gRPC closes its listener for good when accept4 fails, as it does when descriptors run out, and
// has no setting for how many sockets it takes. So this program has its own accept4, which all its
// listeners call in place of the C library's.

#include <dlfcn.h>
#include <sys/socket.h>
#include <unistd.h>

#include <atomic>
#include <bit>
#include <cerrno>
#include <chrono>
#include <thread>

#include "common/os/process_limits.h"
#include "server/compute/headroom.h"
#include "server/daemon/loader.h"
#include "server/log/log.h"

namespace ema {
namespace {

// A listener that cannot accept stays readable. Waiting keeps its thread from spinning on it.
constexpr std::chrono::milliseconds kPause(20);

// Clients try again and again, so only the first, second, fourth and so on are logged.
void LogRefusal(const absl::Status& why) {
  static std::atomic<uint64_t> refusals = 0;
  const uint64_t count = ++refusals;
  if (!std::has_single_bit(count)) return;
  Log(LogLevel::kError, "connection_refused", {{"error", why.message()}, {"so_far", count}});
}

int Accept(int listener, sockaddr* address, socklen_t* size, int flags) {
  static const auto real = reinterpret_cast<decltype(&accept4)>(dlsym(RTLD_NEXT, "accept4"));
  const int fd = real(listener, address, size, flags);
  if (fd >= 0) {
    const absl::Status room = CheckDescriptor(fd, kSocketFileParts);
    if (room.ok()) return fd;
    close(fd);
    LogRefusal(room);
    errno = EINTR;  // The caller goes on to the next that is waiting.
  } else if (errno == EMFILE || errno == ENFILE || errno == ENOMEM || errno == ENOBUFS) {
    LogRefusal(ErrnoError("cannot accept a connection"));
    std::this_thread::sleep_for(kPause);
    errno = EAGAIN;
  }
  return -1;
}

}  // namespace
}  // namespace ema

int EmadAccept(int listener, sockaddr* address, socklen_t* size, int flags) {
  return ema::Accept(listener, address, size, flags);
}
