// Runs the GPU kernels' own code on the host, one thread after another.

#ifndef EMA_TESTS_CUDA_DOUBLE_HOST_GRID_H_
#define EMA_TESTS_CUDA_DOUBLE_HOST_GRID_H_

#include <algorithm>

#include "server/compute/cuda/kernel.h"

namespace ema::gpu_kernel {

struct HostReduce {
  static void Fault(const Args& args, uint32_t segment) {
    *args.fault = std::min(*args.fault, segment);
  }
  static void Add(double* sum, double value) { *sum += value; }
  static void AddTogether(double* sum, double value) { Add(sum, value); }
};

using HostKernel = void (*)(const Args&, int64_t tile, int thread);

inline constexpr HostKernel kScan = ScanThread<HostReduce>;
inline constexpr HostKernel kBlendFloat = BlendThread<float, HostReduce>;
inline constexpr HostKernel kBlendDouble = BlendThread<double, HostReduce>;
inline constexpr HostKernel kConvert = ConvertThread<HostReduce>;

// Backwards, since a GPU promises no order.
inline void RunTiles(HostKernel kernel, const Args& args, int64_t first, int64_t end) {
  for (int64_t tile = end; tile-- > first;) {
    for (int thread = kThreads; thread-- > 0;) kernel(args, tile, thread);
  }
}

}  // namespace ema::gpu_kernel

#endif  // EMA_TESTS_CUDA_DOUBLE_HOST_GRID_H_
