#ifndef EMA_SERVER_COMPUTE_LIBTORCH_LIBTORCH_FILE_H_
#define EMA_SERVER_COMPUTE_LIBTORCH_LIBTORCH_FILE_H_

#include <dlfcn.h>

#include <cstdlib>

namespace ema {

// Opens the LibTorch of the Python that started this program, or else the first on the search path.
// It stays loaded. Null if it fails, with the cause in dlerror(). This needs only the C library.
inline void* OpenLibTorchFile() {
  const char* named = std::getenv("_EMA_SIDECAR_LIBTORCH");
  return dlopen(named != nullptr ? named : "libtorch_cpu.so", RTLD_LAZY | RTLD_LOCAL);
}

}  // namespace ema

#endif  // EMA_SERVER_COMPUTE_LIBTORCH_LIBTORCH_FILE_H_
