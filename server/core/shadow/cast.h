// Writes tensors of a version into a trainer's memory, in the dtypes of its teacher.

#ifndef EMA_SERVER_CORE_SHADOW_CAST_H_
#define EMA_SERVER_CORE_SHADOW_CAST_H_

#include <cstddef>
#include <span>

#include "server/core/shadow/placement.h"

namespace ema {

struct CastTarget {
  size_t track;
  size_t tensor;
  Dtype dtype;  // Of the same kind as the tensor's. One that cannot be averaged keeps its own.
  std::byte* to;
};

// `version` is at rest. Fails if a value overflows, or if it stores one of the tensors only once.
absl::Status MakeCasts(const Placement& placement, const Version& version,
                       std::span<const CastTarget> targets);

}  // namespace ema

#endif  // EMA_SERVER_CORE_SHADOW_CAST_H_
