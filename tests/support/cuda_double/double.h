// A stand-in for the NVIDIA driver, which tests load through $EMA_SIDECAR_LIBCUDA.
//
// Work runs late, on a thread for each stream. Each GPU has one engine for copies to the host and
// one for copies from it, which serve them in the order of their issue. A GPU address is not where
// its bytes are: the host reads zeros there. What the real driver leaves undefined is written to
// the file `violations` in $EMA_DOUBLE_FOLDER, which fails the test. Other files there bring
// faults:
//
//   fail-SYMBOL   that entry point returns an error
//   free-bytes    each GPU has this much memory in all
//   cuda-11.8     the driver is for that release, and otherwise newer than any nvcc
//   no-peers      memory cannot be imported on another GPU
//   illegal       a kernel faults, which spoils the process's contexts for good
//   stall         an update stops after its scan until it is removed, and creates `stalled`
//   copies        each copy to the host adds a line with its size, as it begins
//   hold-copies   a copy to the host that has begun does not end until it is removed
//   slow-copies   each copy to the host on any stream but the default one is slow
//   cpu-kernels   host memory passes for a GPU's, and the default stream's work is done when its
//                 call returns, so that PyTorch's own CPU kernels can stand for that stream's
//
// It also creates `context` with the first context, and adds a dot to `launches` for each launch.
// $EMA_DOUBLE_GPUS lists the visible GPUs, one digit each. Without it, $CUDA_VISIBLE_DEVICES may
// name one of the two.

#ifndef EMA_TESTS_CUDA_DOUBLE_DOUBLE_H_
#define EMA_TESTS_CUDA_DOUBLE_DOUBLE_H_

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>

#include "common/cuda/driver.h"

#define EMA_DOUBLE_EXPORT extern "C" __attribute__((visibility("default"))) int

// The definitions must match the product's own declarations.
#define EMA_DOUBLE_DECLARE(name, ...) EMA_DOUBLE_EXPORT name(__VA_ARGS__);
namespace ema::cuda {
EMA_CUDA_ENTRY_POINTS(EMA_DOUBLE_DECLARE)

inline constexpr int kInvalidValue = 1;
inline constexpr int kInvalidContext = 201;
inline constexpr int kNoPeerAccess = 217;
inline constexpr int kIllegalAddress = 700;

std::filesystem::path FileNamed(const std::string& name);
bool IsSet(const std::string& name);

// Records it, and returns kInvalidValue.
int Violation(const std::string& what);
void Spoil();

// What an entry point must return instead of doing its work, or 0.
int Refusal(const char* symbol);
#define EMA_DOUBLE_ENTER() \
  if (const int refusal = Refusal(__func__); refusal != 0) return refusal

// The digit of the GPU whose context is current.
int CurrentGpu();
bool IsVisible(int gpu);

// The bytes behind a range that `gpu` may use. Otherwise null, and the contexts are spoilt.
std::byte* Resolve(int gpu, const void* address, int64_t bytes);
bool IsPinned(const void* host, int64_t bytes);

// `stream` belongs to the current context.
int Enqueue(void* stream, std::function<void()> work);
void SynchronizeGpu();

}  // namespace ema::cuda

#endif  // EMA_TESTS_CUDA_DOUBLE_DOUBLE_H_
