// Updates that a trainer computed itself, and that are added to a tensor's weights.

#ifndef EMA_COMMON_TENSOR_ADDITION_H_
#define EMA_COMMON_TENSOR_ADDITION_H_

#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "common/tensor/tensor.h"

namespace ema {

// As ema.v1.Addition. It owns nothing.
struct Addition {
  Dtype dtype;
  std::span<const std::byte> values;  // Row-major, and aligned to nothing.
  // The row that each row of the values goes to. One may come several times.
  std::span<const int64_t> rows;
  int64_t first = 0;  // With no rows: the element that the first value goes to.
};

// Takes any addition. The functions below need one that has passed.
absl::Status ValidateAddition(const TensorSpec& tensor, const Addition& addition);

// The elements of the tensor that the values go to, in their order.
void ForEachRange(const TensorSpec& tensor, const Addition& addition,
                  absl::FunctionRef<void(int64_t first, int64_t count)> range);

// Rounds as Tensor.add_ does. `weights` is the whole tensor, row-major.
void Add(const TensorSpec& tensor, const Addition& addition, std::byte* weights);

bool AllFinite(const Addition& addition);

}  // namespace ema

#endif  // EMA_COMMON_TENSOR_ADDITION_H_
