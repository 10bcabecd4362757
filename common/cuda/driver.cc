#include "common/cuda/driver.h"

#include <dlfcn.h>

#include <map>
#include <string>

#include "common/base/mutex.h"
#include "common/base/status.h"
#include "common/base/typed.h"

namespace ema::cuda {
namespace {

constexpr const char* kSystemLibrary = "libcuda.so.1";

absl::StatusOr<Driver> LoadLibrary(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) return InvalidError("there is no NVIDIA driver (", dlerror(), ")");
  Driver driver{.is_system = path == kSystemLibrary};
#define EMA_CUDA_FIND(name, ...)                                                \
  driver.name = reinterpret_cast<decltype(driver.name)>(dlsym(library, #name)); \
  if (driver.name == nullptr) return InvalidError("the NVIDIA driver is too old to have " #name);
  EMA_CUDA_ENTRY_POINTS(EMA_CUDA_FIND)
#undef EMA_CUDA_FIND
  EMA_RETURN_IF_ERROR(driver.Check(driver.cuInit(0), "start"));
  return driver;
}

}  // namespace

absl::StatusOr<const Driver*> Driver::Load() {
  static auto* const mutex = new Mutex();
  static auto* const loaded = new std::map<std::string, Driver>();
  const std::string named = Variable("EMA_SIDECAR_LIBCUDA");
  const std::string path = named.empty() ? kSystemLibrary : named;
  const MutexLock lock(*mutex);
  if (!loaded->contains(path)) {
    EMA_ASSIGN_OR_RETURN(const Driver driver, LoadLibrary(path));
    loaded->emplace(path, driver);
  }
  return &loaded->at(path);
}

absl::Status Driver::Check(int result, absl::string_view action) const {
  if (result == 0) return absl::OkStatus();
  const char* text = nullptr;
  if (cuGetErrorString(result, &text) != 0) text = "unknown";
  return {
      result == kOutOfMemory ? absl::StatusCode::kResourceExhausted : absl::StatusCode::kInternal,
      absl::StrCat("CUDA cannot ", action, ": ", text, " (error ", result, ")")};
}

}  // namespace ema::cuda
