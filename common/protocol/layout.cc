#include "common/protocol/layout.h"

#include <utility>

namespace ema {

Layout::Layout(Manifest tensors, Dtype shadow_dtype)
    : manifest(std::move(tensors)), shadow(shadow_dtype), offsets(manifest.size()) {
  for (size_t i = 0; i < manifest.size(); ++i) {
    const Rule rule = manifest[i].rule;
    if (rule == Rule::kIgnore) continue;
    int64_t& end = IsPushed(rule) ? track_bytes : constant_bytes;
    offsets[i] = RoundUp(end, kTensorAlignment);
    end = offsets[i] + StoredBytes(i);
    if (IsPushed(rule)) pushed.push_back(i);
    if (rule == Rule::kAverage) averaged_elements += manifest[i].elements();
  }
}

Dtype Layout::StoredDtype(size_t tensor) const {
  const TensorSpec& spec = manifest[tensor];
  return spec.rule == Rule::kAverage ? AverageDtype(spec.dtype, shadow) : spec.dtype;
}

int64_t Layout::StoredBytes(size_t tensor) const {
  const TensorSpec& spec = manifest[tensor];
  return spec.rule == Rule::kAverage ? spec.elements() * DtypeSize(StoredDtype(tensor))
                                     : spec.bytes();
}

}  // namespace ema
