// What the GPU kernels are given: a table of work that covers any number of tensors.

#ifndef EMA_SERVER_COMPUTE_CUDA_KERNEL_ARGS_H_
#define EMA_SERVER_COMPUTE_CUDA_KERNEL_ARGS_H_

#include <cstddef>
#include <cstdint>

namespace ema::gpu_kernel {

// A block of threads takes one tile. Each thread loads all its scalars before it uses one, which
// keeps enough reads in flight to fill the memory bus.
inline constexpr int kThreads = 256;
inline constexpr int kScalarsPerThread = 16;
inline constexpr int64_t kTile = int64_t{kThreads} * kScalarsPerThread;

// The table notes a segment for every stretch of this many tiles. That is 15 KB for 10^9 scalars,
// and most stretches lie in one segment, so that their threads have no search to make.
inline constexpr int64_t kStretchTiles = 64;

// No vector load is wider than 16 bytes.
inline constexpr int64_t kWidestLoad = 16;

// A track's sum is spread over this many addresses, so that atomic adds do not queue.
inline constexpr int kSumParts = 256;
inline constexpr uint32_t kNoFault = UINT32_MAX;

// What is only copied passes as the type of its size.
enum class Scalar : uint8_t { kFloat32, kFloat64, kFloat16, kBFloat16, kByte };

enum class Action : uint8_t { kAverage, kCheckAndCopy, kCopy };

struct Axis {
  int64_t size;
  int64_t stride;  // In scalars.
};

// The scalars of one tensor, or of a part of one.
struct Segment {
  const std::byte* data;
  int64_t offset;  // Where they go in each track, in bytes.
  int64_t count;
  int64_t first_tile;
  uint32_t first_axis;  // Its axes are listed innermost first.
  uint8_t axes;         // 0 if the scalars are contiguous.
  Scalar scalar;
  Scalar target;  // The type that they become. The shadow's, if they are averaged.
  Action action;
  // Whether the scalars are contiguous, and start at a multiple of kWidestLoad here and in a track.
  bool aligned;
};

struct Track {
  std::byte* data;  // A multiple of kWidestLoad.
  double rate;
};

struct Args {
  const Segment* segments;  // None is empty.
  // The segment of each stretch's first tile, and then the last segment.
  const uint32_t* stretches;
  const Axis* axes;
  const Track* tracks;
  uint32_t track_count;
  uint32_t* fault;  // The first segment with a value that is not finite, or that overflows.
  double* sums;     // For each track, kSumParts parts of the sum of (weights - old average)^2.
};

// Their names in kernel.cu.
inline constexpr const char* kScanKernel = "ema_scan";
inline constexpr const char* kBlendFloatKernel = "ema_blend_float";
inline constexpr const char* kBlendDoubleKernel = "ema_blend_double";
inline constexpr const char* kConvertKernel = "ema_convert";

}  // namespace ema::gpu_kernel

#endif  // EMA_SERVER_COMPUTE_CUDA_KERNEL_ARGS_H_
