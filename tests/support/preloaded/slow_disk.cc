// Preloaded into a daemon, it makes the disk slow or hung while a file of that name is in
// $EMA_SLOW_DISK_FOLDER. Its files are the only ones that a daemon writes with pwritev.

#include <dlfcn.h>
#include <sys/uio.h>

#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <thread>

namespace {

bool IsSet(const char* fault) {
  const char* folder = std::getenv("EMA_SLOW_DISK_FOLDER");
  return folder != nullptr && std::filesystem::exists(std::filesystem::path(folder) / fault);
}

}  // namespace

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" __attribute__((visibility("default"))) ssize_t pwritev(int fd, const iovec* parts,
                                                                  int count, off_t offset) {
  constexpr std::chrono::milliseconds kPause(100);
  if (IsSet("slow")) std::this_thread::sleep_for(kPause);
  while (IsSet("hung")) std::this_thread::sleep_for(kPause);
  static const auto next = reinterpret_cast<decltype(&pwritev)>(dlsym(RTLD_NEXT, "pwritev"));
  return next(fd, parts, count, offset);
}
