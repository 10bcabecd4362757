#include "server/core/intake/delta_base.h"

#include <algorithm>
#include <utility>

#include "common/base/status.h"

namespace ema {

DeltaBase::DeltaBase(std::shared_ptr<const Layout> layout)
    : layout_(std::move(layout)), offsets_(layout_->manifest.size()) {
  for (const size_t i : layout_->pushed) {
    const TensorSpec& tensor = layout_->manifest[i];
    offsets_[i] = RoundUp(bytes_, FlatAlignment(tensor.element_size()));
    bytes_ = offsets_[i] + tensor.bytes();
  }
}

absl::StatusOr<std::unique_ptr<DeltaBase>> DeltaBase::Create(HostDevice& host,
                                                             std::shared_ptr<const Layout> layout) {
  std::unique_ptr<DeltaBase> delta_base(new DeltaBase(std::move(layout)));
  EMA_RETURN_IF_ERROR(WithContext(host.CheckRoom(delta_base->bytes_), "cannot keep the weights"));
  EMA_ASSIGN_OR_RETURN(delta_base->memory_,
                       Mapping::Anonymous(std::max<int64_t>(delta_base->bytes_, 1)));
  delta_base->memory_.Prefault();
  delta_base->charge_ = host.budget().Charge(delta_base->bytes_);
  return delta_base;
}

absl::Status DeltaBase::TakeFirstWeights(const Placement& placement, const Version& version) {
  std::vector<Conversion> copies;
  for (const size_t i : layout_->pushed) {
    const TensorSpec& tensor = layout_->manifest[i];
    Conversion& copy = copies.emplace_back(
        Conversion{version.DataOf(0, i), ScalarDtype(version.layout->StoredDtype(i)),
                   memory_.data() + offsets_[i], ScalarDtype(tensor.dtype)});
    if (copy.from_dtype == copy.to_dtype) copy.from_dtype = copy.to_dtype = Dtype::kUInt8;
    copy.elements = tensor.bytes() / DtypeSize(copy.to_dtype);
  }
  EMA_RETURN_IF_ERROR(placement.device().CopyOut(copies).status());
  step = 0;
  return absl::OkStatus();
}

absl::Status DeltaBase::Change(std::span<const Patch> patches,
                               std::span<const std::pair<int64_t, Addition>> additions) {
  const Manifest& manifest = layout_->manifest;
  for (const Patch& patch : patches) EMA_RETURN_IF_ERROR(ValidatePatch(patch, bytes_));
  for (const auto& [tensor, addition] : additions) {
    if (tensor < 0 || tensor >= std::ssize(manifest)) {
      return InvalidError("an addition names tensor ", tensor, " of ", manifest.size());
    }
    EMA_RETURN_IF_ERROR(ValidateAddition(manifest[tensor], addition));
  }
  step.reset();
  for (const Patch& patch : patches) ApplyPatch(patch, memory_.data());
  for (const auto& [tensor, addition] : additions) {
    Add(manifest[tensor], addition, memory_.data() + offsets_[tensor]);
  }
  return absl::OkStatus();
}

std::vector<WeightsPart> DeltaBase::Parts() const {
  std::vector<WeightsPart> parts;
  parts.reserve(layout_->pushed.size());
  for (const size_t i : layout_->pushed) {
    const TensorSpec& tensor = layout_->manifest[i];
    parts.push_back(
        {i, {memory_.data() + offsets_[i], tensor.element_size()}, 0, tensor.elements()});
  }
  return parts;
}

}  // namespace ema
