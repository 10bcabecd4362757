#include "common/tensor/addition.h"

#include <cstring>
#include <type_traits>

#include "common/base/status.h"
#include "common/tensor/scalars.h"

namespace ema {
namespace {

bool IsInteger(Dtype dtype) { return dtype >= Dtype::kInt8 && dtype <= Dtype::kUInt64; }

void WithFloat(Dtype dtype, auto use) {
  if (dtype == Dtype::kFloat16) return use(Half{});
  if (dtype == Dtype::kBFloat16) return use(Brain{});
  return ScalarDtype(dtype) == Dtype::kFloat32 ? use(float{}) : use(double{});
}

// Unsigned sums wrap as signed ones do in PyTorch.
void WithUnsigned(int64_t size, auto use) {
  if (size == 1) return use(uint8_t{});
  if (size == 2) return use(uint16_t{});
  return size == 4 ? use(uint32_t{}) : use(uint64_t{});
}

template <class Scalar>
Scalar At(const std::byte* data, int64_t index) {
  Scalar value;
  std::memcpy(&value, data + index * sizeof(Scalar), sizeof(Scalar));
  return value;
}

template <class Weight, class Value, class Sum>
void AddAs(const TensorSpec& tensor, const Addition& addition, std::byte* weights) {
  const int64_t scalars = IsComplex(tensor.dtype) ? 2 : 1;
  int64_t next = 0;
  ForEachRange(tensor, addition, [&](int64_t first, int64_t count) {
    for (int64_t i = first * scalars; i < (first + count) * scalars; ++i) {
      const auto sum = Cast<Weight>(Cast<Sum>(At<Weight>(weights, i)) +
                                    Cast<Sum>(At<Value>(addition.values.data(), next++)));
      std::memcpy(weights + i * sizeof(Weight), &sum, sizeof(Weight));
    }
  });
}

int64_t RowElements(const TensorSpec& tensor) { return tensor.elements() / tensor.shape[0]; }

absl::Status Validate(const TensorSpec& tensor, const Addition& addition) {
  if (!IsPushed(tensor.rule)) {
    return InvalidError("it has the rule ", RuleName(tensor.rule), ", and so takes no delta");
  }
  if (!(IsFloat(tensor.dtype) && IsFloat(addition.dtype)) &&
      !(IsComplex(tensor.dtype) && IsComplex(addition.dtype)) &&
      !(IsInteger(tensor.dtype) && addition.dtype == tensor.dtype)) {
    return MismatchError("a delta of dtype ", DtypeName(addition.dtype),
                         " cannot be added to dtype ", Quoted(tensor.dtype_name()));
  }
  const int64_t size = DtypeSize(addition.dtype);
  const int64_t count = std::ssize(addition.values) / size;
  if (count * size != std::ssize(addition.values)) return InvalidError("its delta ends in a value");
  if (addition.rows.empty()) {
    if (addition.first >= 0 && addition.first <= tensor.elements() - count) return absl::OkStatus();
    return InvalidError(count, " values from element ", addition.first,
                        " on are out of range for shape ", ShapeText(tensor.shape));
  }
  for (const int64_t row : addition.rows) {
    if (!tensor.shape.empty() && row >= 0 && row < tensor.shape[0]) continue;
    return InvalidError("row ", row, " is out of range for shape ", ShapeText(tensor.shape));
  }
  const int64_t rows = std::ssize(addition.rows);
  if (count % rows == 0 && count / rows == RowElements(tensor)) return absl::OkStatus();
  return MismatchError(count, " values are not ", rows, " rows of shape ", ShapeText(tensor.shape));
}

}  // namespace

absl::Status ValidateAddition(const TensorSpec& tensor, const Addition& addition) {
  return WithContext(Validate(tensor, addition), TensorText(tensor.name));
}

void ForEachRange(const TensorSpec& tensor, const Addition& addition,
                  absl::FunctionRef<void(int64_t first, int64_t count)> range) {
  if (addition.rows.empty()) {
    return range(addition.first, std::ssize(addition.values) / DtypeSize(addition.dtype));
  }
  const int64_t count = RowElements(tensor);
  for (const int64_t row : addition.rows) range(row * count, count);
}

void Add(const TensorSpec& tensor, const Addition& addition, std::byte* weights) {
  if (IsInteger(tensor.dtype)) {
    return WithUnsigned(tensor.element_size(), [&]<class Integer>(Integer /*kind*/) {
      AddAs<Integer, Integer, uint64_t>(tensor, addition, weights);
    });
  }
  WithFloat(tensor.dtype, [&]<class Weight>(Weight /*kind*/) {
    WithFloat(addition.dtype, [&]<class Value>(Value /*kind*/) {
      using Sum = std::conditional_t<sizeof(Weight) == 8 || sizeof(Value) == 8, double, float>;
      AddAs<Weight, Value, Sum>(tensor, addition, weights);
    });
  });
}

bool AllFinite(const Addition& addition) {
  bool finite = true;
  if (!CanAverage(addition.dtype)) return true;
  WithFloat(addition.dtype, [&]<class Value>(Value /*kind*/) {
    const auto count = static_cast<int64_t>(addition.values.size() / sizeof(Value));
    for (int64_t i = 0; i < count; ++i) finite &= IsFinite(At<Value>(addition.values.data(), i));
  });
  return finite;
}

}  // namespace ema
