// Preloaded, it has C++ streams read the cgroups' files from under $CGROUP_DOUBLE_ROOT. A
// memory.current that is missing there gives the size of the process's shadows.

#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <string>

namespace {

FILE* CountShadows() {
  uintmax_t bytes = 0;
  std::error_code gone;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    if (!read_symlink(entry, gone).string().starts_with("/memfd:ema-shadow")) continue;
    const uintmax_t size = entry.file_size(gone);
    if (!gone) bytes += size;
  }
  FILE* file = std::tmpfile();
  std::fputs(std::to_string(bytes).c_str(), file);
  std::fseek(file, 0, SEEK_SET);
  return file;
}

}  // namespace

// The C library's names for the parameters are reserved ones.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" [[gnu::visibility("default")]] FILE* fopen64(const char* path, const char* mode) {
  static const auto real = reinterpret_cast<decltype(&fopen64)>(dlsym(RTLD_NEXT, "fopen64"));
  const char* root = std::getenv("CGROUP_DOUBLE_ROOT");
  const std::string name = path;
  const bool moved = name == "/proc/self/cgroup" || name.starts_with("/sys/fs/cgroup/");
  FILE* file = real(root != nullptr && moved ? (root + name).c_str() : path, mode);
  return file == nullptr && name.ends_with("/job/memory.current") ? CountShadows() : file;
}
