// Where each tensor of a model lies in its buffers. Trainers rely on it: see FdResponse.Version.

#ifndef EMA_COMMON_PROTOCOL_LAYOUT_H_
#define EMA_COMMON_PROTOCOL_LAYOUT_H_

#include <cstdint>
#include <vector>

#include "common/tensor/tensor.h"

namespace ema {

// A track's buffer holds the tensors that are pushed, and one buffer of constants, which all tracks
// and versions share, holds those that are stored once. Both are flat, with aligned tensors.
struct Layout {
  // `tensors` has passed ValidateManifest.
  Layout(Manifest tensors, Dtype shadow_dtype);

  // The type in which a tensor is held and served, and its size in that type.
  Dtype StoredDtype(size_t tensor) const;
  int64_t StoredBytes(size_t tensor) const;

  Manifest manifest;
  Dtype shadow;
  std::vector<int64_t> offsets;  // For each tensor, into the buffer that holds it.
  std::vector<size_t> pushed;    // The tensors that a push carries.
  int64_t track_bytes = 0;
  int64_t constant_bytes = 0;
  int64_t averaged_elements = 0;
};

}  // namespace ema

#endif  // EMA_COMMON_PROTOCOL_LAYOUT_H_
