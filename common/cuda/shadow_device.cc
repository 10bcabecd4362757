#include "common/cuda/shadow_device.h"

#include <cstdint>
#include <string>

#include "common/cuda/gpu.h"

namespace ema {

absl::Status NoShadowDevice(absl::string_view device, absl::string_view where,
                            const absl::Status& why, const Manifest& manifest, Dtype shadow,
                            size_t tracks) {
  const std::string head = absl::StrCat("shadow device ", Quoted(device), " is not available to ",
                                        where, ": ", why.message());
  if (!cuda::NamesGpu(device)) return InvalidError(head);
  uint64_t bytes = 0;
  for (const TensorSpec& tensor : manifest) {
    if (!IsPushed(tensor.rule)) continue;
    bytes += tensor.rule == Rule::kAverage
                 ? tensor.elements() * DtypeSize(AverageDtype(tensor.dtype, shadow))
                 : tensor.bytes();
  }
  const char* advice = "; shadow_device=\"cpu\" keeps it on the host";
  if (absl::IsResourceExhausted(why)) {
    return absl::ResourceExhaustedError(
        absl::StrCat(head, "; the shadow needs ", bytes * tracks, " bytes more", advice));
  }
  return InvalidError(head, "; the shadow needs ", bytes * tracks,
                      " bytes, and without that GPU 0 are free", advice);
}

}  // namespace ema
