#include "common/tensor/tensor.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <memory_resource>
#include <string_view>
#include <unordered_set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "common/base/status.h"
#include "common/base/text.h"

namespace ema {
namespace {

constexpr size_t kMaxNameBytes = 255;
constexpr size_t kMaxTensorNameBytes = 4096;
constexpr size_t kMaxRank = 64;
constexpr int64_t kMaxOpaqueSize = 256;
// Above any machine's memory, and so far below 2^63 that widening and padding cannot overflow.
constexpr int64_t kMaxModelBytes = int64_t{1} << 48;

absl::Status ValidateShape(const std::vector<int64_t>& shape, int64_t bytes) {
  if (shape.size() > kMaxRank) {
    return InvalidError("it has ", shape.size(), " dimensions; the limit is ", kMaxRank);
  }
  for (const int64_t extent : shape) {
    if (extent < 0) return InvalidError("shape ", ShapeText(shape), " is negative");
    if (__builtin_mul_overflow(bytes, std::max<int64_t>(extent, 1), &bytes) ||
        bytes > kMaxModelBytes) {
      return InvalidError("the size of shape ", ShapeText(shape), " overflows");
    }
  }
  return absl::OkStatus();
}

absl::Status ValidatePart(const TensorSpec& tensor) {
  const auto& [whole, start, flat] = *tensor.part;
  EMA_RETURN_IF_ERROR(ValidateShape(whole, tensor.element_size()));
  const std::vector<int64_t> room =
      flat ? std::vector{TensorSpec{.shape = whole}.elements()} : whole;
  bool fits = start.size() == room.size() && tensor.shape.size() == room.size();
  for (size_t i = 0; fits && i < room.size(); ++i) {
    fits = start[i] >= 0 && start[i] <= room[i] - tensor.shape[i];
  }
  return fits ? absl::OkStatus() : InvalidError("there is no such part as ", PartText(tensor));
}

absl::Status ValidateTensor(const TensorSpec& tensor) {
  if (tensor.dtype == Dtype::kOpaque &&
      (tensor.opaque_size < 1 || tensor.opaque_size > kMaxOpaqueSize)) {
    return InvalidError("an opaque element takes 1 to ", kMaxOpaqueSize, " bytes, not ",
                        tensor.opaque_size);
  }
  if (tensor.rule == Rule::kAverage && !CanAverage(tensor.dtype)) {
    return InvalidError("dtype ", Quoted(tensor.dtype_name()), " cannot be averaged; copy it");
  }
  EMA_RETURN_IF_ERROR(ValidateShape(tensor.shape, tensor.element_size()));
  return tensor.part ? ValidatePart(tensor) : absl::OkStatus();
}

}  // namespace

absl::string_view RuleName(Rule rule) {
  constexpr std::array<absl::string_view, 5> kNames = {"average", "copy", "mask", "once", "ignore"};
  return kNames[static_cast<size_t>(rule) - 1];
}

bool CanChangeRule(Rule from, Rule to) {
  if (to == Rule::kAverage) return from == Rule::kOnce || from == Rule::kCopy;
  return to == Rule::kCopy && from == Rule::kOnce;
}

void TensorSpec::SetDtype(absl::string_view dtype_name, int64_t size) {
  dtype = DtypeFromName(dtype_name);
  opaque_name = dtype == Dtype::kOpaque ? std::string(dtype_name) : "";
  opaque_size = dtype == Dtype::kOpaque ? size : 0;
}

std::string TensorSpec::dtype_name() const {
  return dtype == Dtype::kOpaque ? opaque_name : std::string(DtypeName(dtype));
}

std::vector<std::string> TensorSpec::names() const {
  std::vector<std::string> all = {name};
  all.insert(all.end(), aliases.begin(), aliases.end());
  return all;
}

int64_t TensorSpec::elements() const {
  int64_t count = 1;
  for (const int64_t extent : shape) count *= extent;
  return count;
}

std::string ShapeText(const std::vector<int64_t>& shape) {
  return absl::StrCat("[", absl::StrJoin(shape, ","), "]");
}

std::string PartText(const TensorSpec& tensor) {
  if (!tensor.part) return "the whole";
  return absl::StrCat(ShapeText(tensor.shape), tensor.part->flat ? " at element " : " at ",
                      ShapeText(tensor.part->start), " of ", ShapeText(tensor.part->whole));
}

std::string TensorText(absl::string_view name) { return absl::StrCat("tensor ", Quoted(name)); }

std::string TensorsText(const Manifest& manifest, const std::vector<size_t>& tensors) {
  constexpr size_t kNamed = 3;
  std::string text = tensors.size() == 1 ? "tensor " : "tensors ";
  for (size_t i = 0; i < std::min(tensors.size(), kNamed); ++i) {
    absl::StrAppend(&text, i == 0 ? "" : ", ", Quoted(manifest[tensors[i]].name));
  }
  if (tensors.size() > kNamed) absl::StrAppend(&text, " and ", tensors.size() - kNamed, " more");
  return text;
}

absl::Status ValidateName(absl::string_view kind, absl::string_view name) {
  if (name.empty() || name.size() > kMaxNameBytes) {
    return InvalidError("a ", kind, "'s name takes 1 to ", kMaxNameBytes, " bytes, not ",
                        name.size());
  }
  if (std::any_of(name.begin(), name.end(), absl::ascii_iscntrl)) {
    return InvalidError("the ", kind, " name ", Quoted(name), " holds a control character");
  }
  if (!IsUtf8(name)) return InvalidError("the ", kind, " name ", Quoted(name), " is not UTF-8");
  return absl::OkStatus();
}

absl::Status ValidateShadowDtype(Dtype dtype) {
  if (dtype == Dtype::kFloat32 || dtype == Dtype::kFloat64) return absl::OkStatus();
  return InvalidError("a shadow is float32 or float64, not ", DtypeName(dtype));
}

absl::Status ValidateCast(std::optional<Dtype> dtype) {
  if (!dtype || IsFloat(*dtype)) return absl::OkStatus();
  return InvalidError("a snapshot can be cast to float16, bfloat16, float32 or float64, not ",
                      DtypeName(*dtype));
}

absl::Status NoTensorMatches(const std::vector<std::string>& globs) {
  return absl::NotFoundError(
      absl::StrCat("no tensor's name matches ", Quoted(absl::StrJoin(globs, " or "))));
}

absl::Status ValidateManifest(const Manifest& manifest) {
  std::pmr::monotonic_buffer_resource arena;
  std::pmr::unordered_set<std::string_view> seen(manifest.size(), &arena);
  int64_t total = 0;
  for (const TensorSpec& tensor : manifest) {
    for (size_t i = 0; i <= tensor.aliases.size(); ++i) {
      const std::string& name = i == 0 ? tensor.name : tensor.aliases[i - 1];
      if (name.empty() || name.size() > kMaxTensorNameBytes) {
        return InvalidError("a tensor's name takes 1 to ", kMaxTensorNameBytes, " bytes, not ",
                            name.size());
      }
      if (!IsUtf8(name)) return InvalidError("the name of ", TensorText(name), " is not UTF-8");
      if (!seen.insert(name).second) return InvalidError(TensorText(name), " is listed twice");
    }
    if (const absl::Status status = ValidateTensor(tensor); !status.ok()) {
      return WithContext(status, TensorText(tensor.name));
    }
    total += tensor.bytes();
    if (total > kMaxModelBytes) {
      return InvalidError("the model's size overflows at ", TensorText(tensor.name));
    }
  }
  return absl::OkStatus();
}

absl::Status CheckSameType(const TensorSpec& given, const TensorSpec& registered) {
  if (given.shape != registered.shape) {
    return MismatchError(TensorText(given.name), " has shape ", ShapeText(given.shape),
                         ", registered as ", ShapeText(registered.shape));
  }
  if (given.part != registered.part) {
    return MismatchError(TensorText(given.name), " is ", PartText(given), ", registered as ",
                         PartText(registered));
  }
  if (given.dtype != registered.dtype || given.opaque_name != registered.opaque_name ||
      given.opaque_size != registered.opaque_size) {
    return MismatchError(TensorText(given.name), " has dtype ", Printable(given.dtype_name()),
                         ", registered as ", Printable(registered.dtype_name()));
  }
  return absl::OkStatus();
}

bool MatchesAny(const std::vector<std::string>& globs, const std::string& name) {
  return std::any_of(globs.begin(), globs.end(), [&](const std::string& glob) {
    return glob == name || fnmatch(glob.c_str(), name.c_str(), 0) == 0;
  });
}

}  // namespace ema
