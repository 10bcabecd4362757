// LibTorch's C interface is the same in every release from 2.4 on. It is declared here and found at
// run time, so a build needs no torch, and runs with any.

#include "server/compute/libtorch/libtorch.h"

#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>

#include "absl/status/statusor.h"
#include "common/base/status.h"
#include "server/compute/libtorch/libtorch_file.h"

namespace ema {
namespace {

// Each symbol without its prefix, and its parameters. Those with none return a code. The others
// return 0, or else print the cause. A tensor's handle is a void*.
#define EMA_LIBTORCH_ENTRY_POINTS(X)                                                          \
  X(device_type_cpu)                                                                          \
  X(device_type_cuda)                                                                         \
  X(dtype_uint8)                                                                              \
  X(dtype_float16)                                                                            \
  X(dtype_bfloat16)                                                                           \
  X(dtype_float32)                                                                            \
  X(dtype_float64)                                                                            \
  X(create_tensor_from_blob, void* data, int64_t rank, const int64_t* sizes,                  \
    const int64_t* strides, int64_t offset, int32_t dtype, int32_t device, int32_t ordinal,   \
    void** tensor)                                                                            \
  X(empty_strided, int64_t rank, const int64_t* sizes, const int64_t* strides, int32_t dtype, \
    int32_t device, int32_t ordinal, void** tensor)                                           \
  X(copy_, void* to, void* from, int32_t non_blocking)                                        \
  X(get_data_ptr, void* tensor, void** data)                                                  \
  X(delete_tensor_object, void* tensor)

struct LibTorch {
  std::filesystem::path file;

  // NOLINTNEXTLINE(bugprone-macro-parentheses): `name` is being declared.
#define EMA_LIBTORCH_MEMBER(name, ...) int32_t (*name)(__VA_ARGS__) = nullptr;
  EMA_LIBTORCH_ENTRY_POINTS(EMA_LIBTORCH_MEMBER)
#undef EMA_LIBTORCH_MEMBER
};

using Tensor = std::unique_ptr<void, int32_t (*)(void*)>;

constexpr int64_t kDense = 1;

absl::StatusOr<LibTorch> Open() {
  void* library = OpenLibTorchFile();
  if (library == nullptr) {
    return InvalidError("LibTorch cannot be loaded (", dlerror(),
                        "); install torch 2.4 or later, and put the folder of its libtorch_cpu.so "
                        "in LD_LIBRARY_PATH");
  }
  const link_map* loaded = nullptr;
  dlinfo(library, RTLD_DI_LINKMAP, static_cast<void*>(&loaded));
  LibTorch torch{.file = std::filesystem::absolute(loaded->l_name)};
#define EMA_LIBTORCH_FIND(name, ...)                                                        \
  torch.name = reinterpret_cast<decltype(torch.name)>(dlsym(library, "aoti_torch_" #name)); \
  if (torch.name == nullptr) {                                                              \
    return InvalidError("emad needs torch 2.4 or later, and ", torch.file.string(),         \
                        " has no aoti_torch_" #name);                                       \
  }
  EMA_LIBTORCH_ENTRY_POINTS(EMA_LIBTORCH_FIND)
#undef EMA_LIBTORCH_FIND
  return torch;
}

const absl::StatusOr<LibTorch>& Loaded() {
  static const auto* const torch = new absl::StatusOr<LibTorch>(Open());
  return *torch;
}

int32_t CodeOf(const LibTorch& torch, Dtype dtype) {
  switch (dtype) {
    case Dtype::kFloat16:
      return torch.dtype_float16();
    case Dtype::kBFloat16:
      return torch.dtype_bfloat16();
    case Dtype::kFloat64:
      return torch.dtype_float64();
    default:
      return torch.dtype_float32();
  }
}

// Null if it fails.
Tensor View(const LibTorch& torch, const std::byte* data, Dtype dtype, int64_t elements) {
  void* handle = nullptr;
  torch.create_tensor_from_blob(const_cast<std::byte*>(data), 1, &elements, &kDense, 0,
                                CodeOf(torch, dtype), torch.device_type_cpu(), -1, &handle);
  return {handle, torch.delete_tensor_object};
}

}  // namespace

absl::Status PrepareLibTorch() {
  // The C interface cannot empty the allocator's cache, which would keep a deleted model's memory.
  setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1", 1);
  // A daemon that a trainer starts inherits that trainer's settings.
  unsetenv("PYTORCH_ALLOC_CONF");
  unsetenv("PYTORCH_CUDA_ALLOC_CONF");
  return Loaded().status();
}

absl::Status LibTorchCast(const std::byte* from, Dtype from_dtype, std::byte* to, Dtype to_dtype,
                          int64_t elements) {
  EMA_RETURN_IF_ERROR(Loaded().status());
  const LibTorch& torch = *Loaded();
  const Tensor source = View(torch, from, from_dtype, elements);
  const Tensor target = View(torch, to, to_dtype, elements);
  if (source && target && torch.copy_(target.get(), source.get(), 0) == 0) return absl::OkStatus();
  return absl::InternalError("LibTorch could not cast, and has put the cause in the daemon's log");
}

std::shared_ptr<std::byte> LibTorchGpuTensor(int ordinal, int64_t bytes) {
  if (!Loaded().ok()) return nullptr;
  const LibTorch& torch = *Loaded();
  static const bool has_cuda = dlopen((torch.file.parent_path() / "libtorch_cuda.so").c_str(),
                                      RTLD_LAZY | RTLD_LOCAL) != nullptr;
  const int64_t size = std::max<int64_t>(bytes, 1);
  void* handle = nullptr;
  if (!has_cuda || torch.empty_strided(1, &size, &kDense, torch.dtype_uint8(),
                                       torch.device_type_cuda(), ordinal, &handle) != 0) {
    return nullptr;
  }
  const std::shared_ptr<void> tensor(handle, torch.delete_tensor_object);
  void* data = nullptr;
  if (torch.get_data_ptr(handle, &data) != 0) return nullptr;
  return {tensor, static_cast<std::byte*>(data)};
}

}  // namespace ema
