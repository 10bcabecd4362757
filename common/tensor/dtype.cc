#include "common/tensor/dtype.h"

#include <array>

namespace ema {
namespace {

struct Traits {
  absl::string_view name;
  int64_t size;
};

// In the order of the enum.
constexpr std::array<Traits, 16> kTraits = {{
    {"float32", 4},
    {"float64", 8},
    {"float16", 2},
    {"bfloat16", 2},
    {"complex64", 8},
    {"complex128", 16},
    {"bool", 1},
    {"int8", 1},
    {"int16", 2},
    {"int32", 4},
    {"int64", 8},
    {"uint8", 1},
    {"uint16", 2},
    {"uint32", 4},
    {"uint64", 8},
    {"opaque", 0},
}};

const Traits& TraitsOf(Dtype dtype) { return kTraits[static_cast<size_t>(dtype) - 1]; }

}  // namespace

absl::string_view DtypeName(Dtype dtype) { return TraitsOf(dtype).name; }

Dtype DtypeFromName(absl::string_view name) {
  for (size_t i = 0; i < kTraits.size(); ++i) {
    if (kTraits[i].name == name) return static_cast<Dtype>(i + 1);
  }
  return Dtype::kOpaque;
}

int64_t DtypeSize(Dtype dtype) { return TraitsOf(dtype).size; }

Dtype ScalarDtype(Dtype dtype) {
  if (!IsComplex(dtype)) return dtype;
  return dtype == Dtype::kComplex64 ? Dtype::kFloat32 : Dtype::kFloat64;
}

Dtype AverageDtype(Dtype weights, Dtype shadow) {
  if (!IsComplex(weights)) return shadow;
  return shadow == Dtype::kFloat32 ? Dtype::kComplex64 : Dtype::kComplex128;
}

}  // namespace ema
