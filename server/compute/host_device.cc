#include "server/compute/host_device.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>

#include "common/base/status.h"
#include "common/os/process_limits.h"
#include "common/protocol/chunks.h"
#include "server/compute/headroom.h"
#include "server/compute/host_buffer.h"
#include "server/compute/kernel.h"
#include "server/compute/libtorch/libtorch.h"
#include "server/compute/slide.h"

namespace ema {
namespace {

// A thread's share of work: long enough to stream, short enough that the threads end together.
constexpr int64_t kChunkElements = int64_t{1} << 17;
// A tile stays in the first-level cache while each track takes its turn, so that the weights are
// read from memory once.
constexpr int64_t kTileBytes = int64_t{16} << 10;
// A store through the cache first reads the line that it overwrites. That is waste once the buffer
// is too large to be in the cache at the next step.
constexpr int64_t kBypassCacheBytes = int64_t{8} << 20;
constexpr size_t kNone = std::numeric_limits<size_t>::max();

// One call of Blend, as each thread sees it.
struct BlendJob {
  std::span<const BlendTrack> tracks;
  Dtype shadow;
  bool bypass_cache;

  // Adds to `squared_distance`, which has one entry a track. False on a value that is not finite.
  bool Run(const BlendInput& input, const Slice& slice, double* squared_distance) const {
    const int64_t size = input.weights.element_size;
    const int64_t end = slice.first + slice.count;
    alignas(64) std::array<std::byte, kTileBytes> gathered;
    for (int64_t first = slice.first; first < end; first += kTileBytes / size) {
      const int64_t count = std::min(kTileBytes / size, end - first);
      const std::byte* tile = gathered.data();
      if (input.weights.strides.empty()) {
        tile = input.weights.data + first * size;
      } else {
        Gather(input.weights, first, count, gathered.data());
      }
      const bool finite = input.action == BlendInput::Action::kAverage
                              ? Average(input, tile, first, count, squared_distance)
                              : Copy(input, tile, first, count);
      if (!finite) return false;
    }
    return true;
  }

  bool Average(const BlendInput& input, const std::byte* tile, int64_t first, int64_t count,
               double* squared_distance) const {
    if (tracks.empty()) {
      return KernelAllFinite(tile, ScalarDtype(input.dtype), Scalars(input.dtype, count), shadow);
    }
    const int64_t offset = input.offset + Scalars(input.dtype, first) * DtypeSize(shadow);
    for (const BlendTrack& track : tracks) {
      const KernelResult result =
          RunKernel({tile, ScalarDtype(input.dtype), track.from + offset, track.to + offset, shadow,
                     Scalars(input.dtype, count), track.rate, bypass_cache});
      if (!result.finite) return false;
      *squared_distance++ += result.squared_distance;
    }
    return true;
  }

  bool Copy(const BlendInput& input, const std::byte* tile, int64_t first, int64_t count) const {
    const int64_t size = input.weights.element_size;
    for (const BlendTrack& track : tracks) {
      std::memcpy(track.to + input.offset + first * size, tile, count * size);
    }
    return input.action == BlendInput::Action::kCopy ||
           KernelAllFinite(tile, ScalarDtype(input.dtype), Scalars(input.dtype, count));
  }
};

// Whether a cast of `count` elements made a finite one infinite. A mask's own infinities may stay.
bool Overflowed(const std::byte* from, Dtype from_dtype, const std::byte* to, Dtype to_dtype,
                int64_t count) {
  if (KernelAllFinite(to, to_dtype, count)) return false;
  for (int64_t i = 0; i < count; ++i) {
    if (!KernelAllFinite(to + i * DtypeSize(to_dtype), to_dtype, 1) &&
        KernelAllFinite(from + i * DtypeSize(from_dtype), from_dtype, 1)) {
      return true;
    }
  }
  return false;
}

}  // namespace

absl::Status HostDevice::CheckRoom(int64_t bytes) const {
  return budget_.WithRoom([&] {
    EMA_RETURN_IF_ERROR(CheckAddressSpace(bytes, 0));
    return CheckMemoryAvailable(bytes);
  });
}

absl::StatusOr<std::unique_ptr<Buffer>> HostDevice::Allocate(int64_t bytes) {
  return AllocateWith(bytes, 0);
}

absl::StatusOr<std::unique_ptr<Buffer>> HostDevice::AllocateTrack(int64_t bytes) {
  return AllocateWith(bytes, Slide(bytes).buffer_bytes() - bytes);
}

absl::StatusOr<std::unique_ptr<Buffer>> HostDevice::AllocateWith(int64_t bytes, int64_t uncounted) {
  // Each buffer is a descriptor too, and idle ones must not take those that sockets and files need.
  budget_.WithRoom([] { return CheckNextDescriptor(kModelFileParts); }).IgnoreError();
  absl::StatusOr<std::unique_ptr<Buffer>> buffer;
  EMA_RETURN_IF_ERROR(budget_.WithRoom(
      [&] { return (buffer = AllocateHostBuffer(bytes, budget_, uncounted)).status(); }));
  return buffer;
}

absl::StatusOr<BlendResult> HostDevice::Blend(std::span<const BlendInput> inputs,
                                              std::span<const BlendTrack> tracks, Dtype shadow,
                                              const std::function<void()>& progress) {
  Chunks chunks(kChunkElements);
  int64_t bytes = 0;
  for (size_t i = 0; i < inputs.size(); ++i) {
    chunks.Add(i, inputs[i].elements);
    // Not their sum, since a stream comes a little at a time.
    bytes = std::max(bytes, inputs[i].offset + inputs[i].elements * DtypeSize(shadow));
  }
  const BlendJob job{tracks, shadow, bytes >= kBypassCacheBytes};
  // One sum a chunk, added up in order, so that the total does not depend on the threads.
  std::vector<double> sums(chunks.size() * tracks.size());
  std::vector<size_t> non_finite(chunks.size(), kNone);
  pool_.ParallelFor(chunks.size(), [&](size_t chunk) {
    std::vector<double> own(tracks.size());  // Neighbours in `sums` share a cache line.
    for (const Slice& slice : chunks[chunk]) {
      if (job.Run(inputs[slice.tensor], slice, own.data())) continue;
      non_finite[chunk] = slice.tensor;
      break;
    }
    FlushKernelStores();
    std::copy(own.begin(), own.end(), sums.data() + chunk * tracks.size());
    if (progress) progress();
  });

  BlendResult result{.squared_distance = std::vector<double>(tracks.size())};
  for (size_t i = 0; i < sums.size(); ++i) result.squared_distance[i % tracks.size()] += sums[i];
  const auto first = std::min_element(non_finite.begin(), non_finite.end());
  if (first != non_finite.end() && *first != kNone) result.non_finite = *first;
  return result;
}

bool HostDevice::AllFinite(const std::byte* data, Dtype dtype, int64_t elements) {
  return !CanAverage(dtype) || KernelAllFinite(data, ScalarDtype(dtype), Scalars(dtype, elements));
}

// On the calling thread alone: readers ask for casts, and the pool belongs to the trainers.
absl::StatusOr<std::optional<size_t>> HostDevice::CopyOut(std::span<const Conversion> copies) {
  for (size_t i = 0; i < copies.size(); ++i) {
    const auto& [from, from_dtype, to, to_dtype, elements] = copies[i];
    if (from_dtype == to_dtype) {
      std::memcpy(to, from, elements * DtypeSize(to_dtype));
      continue;
    }
    for (int64_t first = 0; first < elements; first += kLibTorchSerialElements) {
      const int64_t count = std::min(kLibTorchSerialElements, elements - first);
      const std::byte* in = from + first * DtypeSize(from_dtype);
      std::byte* out = to + first * DtypeSize(to_dtype);
      EMA_RETURN_IF_ERROR(LibTorchCast(in, from_dtype, out, to_dtype, count));
      if (Overflowed(in, from_dtype, out, to_dtype, count)) return i;
    }
  }
  return std::nullopt;
}

}  // namespace ema
