// The types of tensor elements.

#ifndef EMA_COMMON_TENSOR_DTYPE_H_
#define EMA_COMMON_TENSOR_DTYPE_H_

#include <cstdint>

#include "absl/strings/string_view.h"

namespace ema {

// The numbers are those of ema.v1.Dtype.
enum class Dtype : uint8_t {
  kFloat32 = 1,
  kFloat64,
  kFloat16,
  kBFloat16,
  kComplex64,
  kComplex128,
  kBool,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUInt8,
  kUInt16,
  kUInt32,
  kUInt64,
  kOpaque,  // Any other type, copied as bytes.
};

// PyTorch's name, such as "bfloat16".
absl::string_view DtypeName(Dtype dtype);

// kOpaque for a name that is not known.
Dtype DtypeFromName(absl::string_view name);

// The bytes in one element. 0 for kOpaque, whose size is the tensor's to say.
int64_t DtypeSize(Dtype dtype);

inline bool IsFloat(Dtype dtype) { return dtype <= Dtype::kBFloat16; }
inline bool IsComplex(Dtype dtype) {
  return dtype == Dtype::kComplex64 || dtype == Dtype::kComplex128;
}
inline bool CanAverage(Dtype dtype) { return IsFloat(dtype) || IsComplex(dtype); }

// The type of a complex number's two parts. Any other type is its own.
Dtype ScalarDtype(Dtype dtype);
inline int64_t Scalars(Dtype dtype, int64_t elements) {
  return IsComplex(dtype) ? 2 * elements : elements;
}

// The type that holds the average of `weights`, in a shadow of kFloat32 or kFloat64.
Dtype AverageDtype(Dtype weights, Dtype shadow);

}  // namespace ema

#endif  // EMA_COMMON_TENSOR_DTYPE_H_
