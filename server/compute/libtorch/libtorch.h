// The daemon's one boundary with LibTorch. It goes through the C interface alone.

#ifndef EMA_SERVER_COMPUTE_LIBTORCH_LIBTORCH_H_
#define EMA_SERVER_COMPUTE_LIBTORCH_LIBTORCH_H_

#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/status/status.h"
#include "common/tensor/dtype.h"

namespace ema {

// LibTorch runs a shorter copy on the calling thread, and a longer one on OpenMP threads, which
// then spin on cores that the trainer needs.
inline constexpr int64_t kLibTorchSerialElements = 32000;

// Fails if there is no LibTorch that will do. Call it before any thread starts, since it changes
// the environment.
absl::Status PrepareLibTorch();

// Casts host memory between real float types, exactly as Tensor.to does.
absl::Status LibTorchCast(const std::byte* from, Dtype from_dtype, std::byte* to, Dtype to_dtype,
                          int64_t elements);

// The memory of a new CUDA tensor, which lives as long as the pointer, or null if LibTorch cannot
// make one. The first call loads LibTorch's CUDA half, which a daemon on the host never pays for.
std::shared_ptr<std::byte> LibTorchGpuTensor(int ordinal, int64_t bytes);

}  // namespace ema

#endif  // EMA_SERVER_COMPUTE_LIBTORCH_LIBTORCH_H_
