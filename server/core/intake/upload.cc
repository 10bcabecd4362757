#include "server/core/intake/upload.h"

#include <algorithm>
#include <utility>

#include "common/base/status.h"

namespace ema {

absl::StatusOr<Upload> Upload::Begin(const Placement& placement, const Registration& registration,
                                     bool replaces) {
  Layout layout(registration.manifest, registration.shadow);
  const size_t tracks = registration.tracks.size();
  const int64_t bytes = static_cast<int64_t>(tracks) * layout.track_bytes;
  const bool on_gpu = placement.gpu != nullptr;
  // On the way to a GPU, the host holds the weights as they came and one track, or all saved ones.
  const int64_t on_the_way = registration.saved ? bytes : 2 * layout.track_bytes;
  const int64_t needed =
      layout.constant_bytes + (on_gpu ? on_the_way : placement.buffers_per_track() * bytes);
  if (!registration.saved) {
    // Which tensors are masks is not known yet, so the weights arrive as plain bytes.
    for (const size_t i : layout.pushed) layout.manifest[i].rule = Rule::kMask;
    layout = Layout(std::move(layout.manifest), layout.shadow);
  }
  const int64_t at_once = layout.constant_bytes + (registration.saved ? bytes : layout.track_bytes);
  // Weights can be wider than their shadow, and both are held for a moment.
  const int64_t peak = std::max(needed, at_once + (registration.saved || on_gpu ? 0 : bytes));
  MemoryBudget& budget = placement.host->budget();
  const bool exempt =
      (registration.recovery || (registration.saved && replaces)) && peak <= budget.limit();
  const absl::StatusOr<Claim> room = exempt ? Claim() : budget.Reserve(peak);
  EMA_RETURN_IF_ERROR(room.status());
  EMA_RETURN_IF_ERROR(placement.host->CheckRoom(peak));
  EMA_ASSIGN_OR_RETURN(Version received, AllocateVersion(*placement.host, std::move(layout),
                                                         registration.saved ? tracks : 1));
  Upload upload(placement, registration, std::move(received));
  upload.room_ = budget.Charge(std::max<int64_t>(peak - at_once, 0));
  return upload;
}

Upload::Upload(const Placement& placement, const Registration& registration, Version received)
    : placement_(placement),
      rules_(RulesOf(registration.manifest)),
      tracks_(registration.tracks.size()),
      saved_(registration.saved.has_value()),
      received_(std::move(received)) {
  const Layout& layout = *received_.layout;
  for (size_t track = 0; track < received_.tracks.size(); ++track) {
    if (registration.saved) received_.tracks[track].progress = registration.saved->tracks[track];
    for (size_t i = 0; i < rules_.size(); ++i) {
      if (!IsPushed(rules_[i]) && (rules_[i] != Rule::kOnce || track > 0)) continue;
      scatter_.Expect(layout.manifest[i].name, received_.DataOf(track, i), layout.StoredBytes(i));
    }
  }
}

absl::Status Upload::CheckSavedValues() const {
  const Layout& layout = *received_.layout;
  for (size_t track = 0; track < tracks_; ++track) {
    for (const size_t i : layout.pushed) {
      const TensorSpec& tensor = layout.manifest[i];
      if (tensor.rule != Rule::kMask &&
          !HostDevice::AllFinite(received_.DataOf(track, i), layout.StoredDtype(i),
                                 tensor.elements())) {
        return InvalidError("the saved average of ", TensorText(tensor.name),
                            " holds NaN or infinity");
      }
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Version> Upload::Finish() && {
  EMA_RETURN_IF_ERROR(scatter_.CheckComplete());
  if (saved_) {
    EMA_RETURN_IF_ERROR(CheckSavedValues());
  } else {
    EMA_ASSIGN_OR_RETURN(received_, ChangeRules(*placement_.host, received_, rules_,
                                                placement_.gpu != nullptr ? 1 : tracks_));
  }
  EMA_RETURN_IF_ERROR(placement_.PrepareSpares(received_));
  room_.reset();
  return std::move(received_);
}

}  // namespace ema
