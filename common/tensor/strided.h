// Reading a tensor in logical order, whatever its strides.

#ifndef EMA_COMMON_TENSOR_STRIDED_H_
#define EMA_COMMON_TENSOR_STRIDED_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

namespace ema {

// A tensor's values in memory. It owns nothing.
struct StridedView {
  const std::byte* data = nullptr;  // The first element.
  int64_t element_size = 0;
  std::span<const int64_t> shape;    // Read only when there are strides.
  std::span<const int64_t> strides;  // In elements. Empty means row-major.
};

// Whether `strides` lay `shape` out in row-major order without holes.
bool IsRowMajor(std::span<const int64_t> shape, std::span<const int64_t> strides);

// The bytes from the first element to the end of the last one. Nothing if a stride is negative
// or the result overflows. Needs one stride for each dimension.
std::optional<int64_t> StridedExtent(const StridedView& view);

// Writes `count` elements to `out`, starting with element `first` of the row-major order.
void Gather(const StridedView& view, int64_t first, int64_t count, std::byte* out);

// Begins to fetch what such a call would read first, and would otherwise wait for.
void PrefetchForGather(const StridedView& view, int64_t first, int64_t count);

}  // namespace ema

#endif  // EMA_COMMON_TENSOR_STRIDED_H_
