#include "server/core/intake/upload.h"

#include <algorithm>
#include <utility>

#include "common/base/status.h"

namespace ema {
namespace {

absl::Status ValidateSaved(const SavedProgress& saved, const std::vector<TrackSpec>& tracks) {
  if (saved.tracks.size() != tracks.size()) {
    return InvalidError("the state has ", saved.tracks.size(), " tracks, not ", tracks.size());
  }
  for (size_t i = 0; i < tracks.size(); ++i) {
    const TrackProgress& track = saved.tracks[i];
    if (track.step < 0 || track.step > saved.step || track.samples_at_start < 0 ||
        track.samples_at_start > track.samples || track.samples > saved.samples) {
      return InvalidError("track ", Quoted(tracks[i].name), " is at step ", track.step, " and ",
                          track.samples, " samples, which does not fit a state at step ",
                          saved.step, " and ", saved.samples, " samples");
    }
  }
  return absl::OkStatus();
}

absl::Status ValidateImport(const Registration& registration) {
  if (registration.tracks.size() != 1) {
    return InvalidError("an import has one track, not ", registration.tracks.size());
  }
  if (registration.transient || registration.if_exists == IfExists::kResume) {
    return InvalidError("an import has no trainer, so it can neither resume nor be transient");
  }
  for (const TensorSpec& tensor : registration.manifest) {
    if (tensor.rule == Rule::kOnce && tensor.aliases.empty()) continue;
    return InvalidError(TensorText(tensor.name),
                        " is imported, so it takes the rule once and no alias");
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status ValidateRegistration(const Registration& registration) {
  EMA_RETURN_IF_ERROR(ValidateName("model", registration.name));
  EMA_RETURN_IF_ERROR(ValidateTracks(registration.tracks));
  EMA_RETURN_IF_ERROR(ValidateShadowDtype(registration.shadow));
  if (registration.manifest.empty()) return InvalidError("it has no tensors");
  EMA_RETURN_IF_ERROR(ValidateManifest(registration.manifest));
  if (registration.transient && ArchivedSchedule(registration.tracks) != nullptr) {
    return InvalidError("a transient model keeps nothing on the disk, and so has no archive");
  }
  if (registration.imported()) EMA_RETURN_IF_ERROR(ValidateImport(registration));
  if (registration.recovery) {
    EMA_RETURN_IF_ERROR(ValidateName("run", registration.recovery->run_id));
  }
  if (!registration.run_id.empty()) EMA_RETURN_IF_ERROR(ValidateName("run", registration.run_id));
  if (registration.saved) return ValidateSaved(*registration.saved, registration.tracks);
  return absl::OkStatus();
}

absl::StatusOr<Upload> Upload::Begin(const Placement& placement, const Registration& registration,
                                     bool replaces) {
  Layout layout(registration.manifest, registration.shadow);
  const size_t tracks = registration.tracks.size();
  const int64_t bytes = static_cast<int64_t>(tracks) * layout.track_bytes;
  // On the way to a GPU, the host holds the weights as they came and one track, or all saved ones.
  const int64_t on_the_way = registration.saved ? bytes : 2 * layout.track_bytes;
  const int64_t needed =
      layout.constant_bytes + (placement.gpu != nullptr ? on_the_way : 2 * bytes);
  if (!registration.saved) {
    // Which tensors are masks is not known yet, so the weights arrive as plain bytes.
    for (const size_t i : layout.pushed) layout.manifest[i].rule = Rule::kMask;
    layout = Layout(std::move(layout.manifest), layout.shadow);
  }
  const int64_t at_once = layout.constant_bytes + (registration.saved ? bytes : layout.track_bytes);
  // Weights can be wider than their shadow, and both are held for a moment.
  const int64_t peak =
      std::max(needed, at_once + (registration.saved || placement.in_place() ? 0 : bytes));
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
      tracks_(registration.tracks.size()),
      saved_(registration.saved.has_value()),
      received_(std::move(received)) {
  for (const TensorSpec& tensor : registration.manifest) rules_.push_back(tensor.rule);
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
  if (placement_.gpu == nullptr) EMA_RETURN_IF_ERROR(PrepareSpares(placement_, received_));
  room_.reset();
  return std::move(received_);
}

}  // namespace ema
