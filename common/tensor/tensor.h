// What is known of a tensor apart from its values, and the checks on it.

#ifndef EMA_COMMON_TENSOR_TENSOR_H_
#define EMA_COMMON_TENSOR_TENSOR_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "common/tensor/dtype.h"

namespace ema {

// What the daemon does with a tensor. The numbers and meanings are those of ema.v1.Rule.
enum class Rule : uint8_t { kAverage = 1, kCopy, kMask, kOnce, kIgnore };

absl::string_view RuleName(Rule rule);

// Whether every push carries a tensor of this rule.
inline bool IsPushed(Rule rule) { return rule <= Rule::kMask; }

// Whether a registered tensor may go from one rule to another: only towards being averaged.
bool CanChangeRule(Rule from, Rule to);

// Where a shard's tensor lies in the whole one. As ema.v1.Part.
struct Part {
  bool operator==(const Part&) const = default;

  std::vector<int64_t> whole;  // The shape.
  std::vector<int64_t> start;  // In each dimension, or, if flat, in the row-major order.
  bool flat = false;
};

struct TensorSpec {
  bool operator==(const TensorSpec&) const = default;

  std::string name;
  Dtype dtype = Dtype::kFloat32;
  std::vector<int64_t> shape;
  Rule rule = Rule::kAverage;
  std::vector<std::string> aliases;  // The other names of a tied tensor.
  std::string opaque_name;           // With kOpaque: the type's name and its size in bytes.
  int64_t opaque_size = 0;
  std::optional<Part> part;  // `shape` is then the part's.

  // Sets the three dtype fields from PyTorch's name for the type and its size.
  void SetDtype(absl::string_view dtype_name, int64_t size);
  std::string dtype_name() const;
  int64_t element_size() const { return dtype == Dtype::kOpaque ? opaque_size : DtypeSize(dtype); }
  // `name`, then the aliases.
  std::vector<std::string> names() const;

  // These two need a spec that passed ValidateManifest.
  int64_t elements() const;
  int64_t bytes() const { return elements() * element_size(); }
};

// A model's tensors, in the order in which their data travels.
using Manifest = std::vector<TensorSpec>;

// Tensors start at multiples of a cache line, so that vector stores are aligned.
inline constexpr int64_t kTensorAlignment = 64;

constexpr int64_t RoundUp(int64_t value, int64_t unit) { return (value + unit - 1) / unit * unit; }

// As in "[8,3]".
std::string ShapeText(const std::vector<int64_t>& shape);

// As in "the whole" or "[4,3] at [4,0] of [8,3]".
std::string PartText(const TensorSpec& tensor);

// As in `tensor "conv.weight"`.
std::string TensorText(absl::string_view name);

// As in `tensor "a" and 2 more`.
std::string TensorsText(const Manifest& manifest, const std::vector<size_t>& tensors);

// Checks the name of a model or a track. `kind` says which, for the message.
absl::Status ValidateName(absl::string_view kind, absl::string_view name);

absl::Status ValidateShadowDtype(Dtype dtype);

// Checks the dtype that a snapshot is cast to.
absl::Status ValidateCast(std::optional<Dtype> dtype);

// The error for a snapshot whose `globs` select nothing.
absl::Status NoTensorMatches(const std::vector<std::string>& globs);

// Checks that names are unique, rules suit their dtypes, and no size can overflow.
absl::Status ValidateManifest(const Manifest& manifest);

// A mismatch error unless `given` has the shape, part and dtype of `registered`.
absl::Status CheckSameType(const TensorSpec& given, const TensorSpec& registered);

// Whether `name` matches one of the shell-style `globs`, in which * also matches dots.
bool MatchesAny(const std::vector<std::string>& globs, const std::string& name);

}  // namespace ema

#endif  // EMA_COMMON_TENSOR_TENSOR_H_
