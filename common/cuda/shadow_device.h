// What either side says of a shadow device that it cannot find.

#ifndef EMA_COMMON_CUDA_SHADOW_DEVICE_H_
#define EMA_COMMON_CUDA_SHADOW_DEVICE_H_

#include "common/base/status.h"
#include "common/tensor/tensor.h"

namespace ema {

// `where` is the process that looked, and `why` is what it found.
absl::Status NoShadowDevice(absl::string_view device, absl::string_view where,
                            const absl::Status& why, const Manifest& manifest, Dtype shadow,
                            size_t tracks);

}  // namespace ema

#endif  // EMA_COMMON_CUDA_SHADOW_DEVICE_H_
