// Preloaded, it has C++ streams read the cgroups' files from under $CGROUP_DOUBLE_ROOT.

#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <string>

// The C library's names for the parameters are reserved ones.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" [[gnu::visibility("default")]] FILE* fopen64(const char* path, const char* mode) {
  static const auto real = reinterpret_cast<decltype(&fopen64)>(dlsym(RTLD_NEXT, "fopen64"));
  const char* root = std::getenv("CGROUP_DOUBLE_ROOT");
  const std::string name = path;
  const bool moved = name == "/proc/self/cgroup" || name.starts_with("/sys/fs/cgroup/");
  return real(root != nullptr && moved ? (root + name).c_str() : path, mode);
}
