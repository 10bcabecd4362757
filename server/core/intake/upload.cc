#include "server/core/intake/upload.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "common/base/status.h"

namespace ema {
namespace {

constexpr int64_t kWidenedBytes = int64_t{64} << 10;

// Whether each tensor's weights fit where its average will lie.
bool CanWiden(const Layout& layout) {
  return std::ranges::all_of(layout.pushed, [&](size_t tensor) {
    return layout.manifest[tensor].bytes() <= layout.StoredBytes(tensor);
  });
}

int64_t WeightBytes(const Layout& layout) {
  int64_t bytes = 0;
  for (const size_t tensor : layout.pushed) bytes += layout.manifest[tensor].bytes();
  return bytes;
}

// Casts from the back, so that no value is written over before it has been read.
absl::Status WidenInPlace(HostDevice& host, std::byte* data, Dtype from, Dtype to, int64_t count) {
  std::vector<std::byte> piece(std::min(kWidenedBytes, count * DtypeSize(from)));
  for (int64_t end = count; end > 0 && from != to;) {
    const int64_t first = std::max<int64_t>(end - kWidenedBytes / DtypeSize(from), 0);
    std::copy(data + first * DtypeSize(from), data + end * DtypeSize(from), piece.begin());
    const Conversion cast{piece.data(), from, data + first * DtypeSize(to), to, end - first};
    EMA_RETURN_IF_ERROR(host.CopyOut({&cast, 1}).status());
    end = first;
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Upload> Upload::Begin(const Placement& placement, const Registration& registration,
                                     bool replaces) {
  Layout layout(registration.manifest, registration.shadow);
  const size_t tracks = registration.tracks.size();
  const bool on_gpu = placement.gpu != nullptr;
  // On the way to a GPU, one track stands for all that are not saved.
  const int64_t built =
      static_cast<int64_t>(on_gpu && !registration.saved ? 1 : tracks) * layout.track_bytes;
  // Tracks that slide need all of a push's weights at once: in the trainer's slot, or else here.
  const int64_t weights = placement.slides && !on_gpu ? WeightBytes(layout) : 0;
  const int64_t slot = registration.shares_memory && !registration.recovery ? weights : 0;
  const int64_t needed = layout.constant_bytes + placement.buffers_per_track() * built +
                         (registration.shares_memory ? 0 : std::min(weights, built));
  const bool widens = !registration.saved && CanWiden(layout);
  if (!registration.saved) {
    // Which tensors are masks is not known yet, so the weights arrive as plain bytes.
    for (const size_t i : layout.pushed) layout.manifest[i].rule = Rule::kMask;
    if (!widens) layout = Layout(std::move(layout.manifest), layout.shadow);
  }
  const int64_t at_once = layout.constant_bytes + (registration.saved ? built : layout.track_bytes);
  // Weights can be wider than their shadow, and then both are held for a moment.
  const int64_t peak = std::max(needed, at_once + (registration.saved || widens ? 0 : built));
  MemoryBudget& budget = placement.host->budget();
  const bool exempt =
      (registration.recovery || (registration.saved && replaces)) && peak <= budget.limit();
  const absl::StatusOr<Claim> room = exempt ? Claim() : budget.Reserve(peak);
  EMA_RETURN_IF_ERROR(room.status());
  EMA_RETURN_IF_ERROR(placement.host->CheckRoom(peak));
  // The trainer may be in another cgroup.
  EMA_RETURN_IF_ERROR(WithContext(CheckMachineMemory(peak + slot), "with the trainer's slot"));
  EMA_ASSIGN_OR_RETURN(Version received, AllocateVersion(*placement.host, std::move(layout),
                                                         registration.saved ? tracks : 1));
  Upload upload(placement, registration, std::move(received));
  upload.widens_ = widens;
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
      const bool comes = IsPushed(rules_[i]) ? !registration.unfinished.contains(track)
                                             : rules_[i] == Rule::kOnce && track == 0;
      if (!comes) continue;
      scatter_.Expect(layout.manifest[i].name, received_.DataOf(track, i), layout.StoredBytes(i));
    }
  }
}

absl::Status Upload::Complete(size_t track, const SlidingTrack& cut_short, int64_t size,
                              std::span<const WeightsPart> weights) {
  const Slide slide(layout().track_bytes);
  if (!saved_ || track >= tracks_ || size < slide.buffer_bytes() ||
      (cut_short.to != 0 && cut_short.to != slide.Opposite(0)) ||
      !(cut_short.rate >= 0 && cut_short.rate <= 1)) {
    return InvalidError("the unfinished track ", track, " is not as a daemon leaves one");
  }
  slide.Complete(InputsOf(layout(), weights), cut_short, layout().shadow, placement_.host->pool(),
                 received_.tracks[track].data());
  return absl::OkStatus();
}

absl::StatusOr<Version> Upload::Widen() const {
  Manifest manifest = layout().manifest;
  for (const size_t i : layout().pushed) {
    TensorSpec& tensor = manifest[i];
    if (HostDevice::AllFinite(received_.DataOf(0, i), tensor.dtype, tensor.elements())) {
      tensor.rule = rules_[i];
    }
  }
  Version first = received_;
  first.layout = std::make_shared<const Layout>(std::move(manifest), layout().shadow);
  for (const size_t i : first.layout->pushed) {
    const TensorSpec& tensor = first.layout->manifest[i];
    std::byte* data = first.DataOf(0, i);
    // A mask before it has taken less room than was kept.
    if (data != received_.DataOf(0, i)) std::memmove(data, received_.DataOf(0, i), tensor.bytes());
    if (tensor.rule != Rule::kAverage) continue;
    EMA_RETURN_IF_ERROR(WidenInPlace(*placement_.host, data, ScalarDtype(tensor.dtype),
                                     first.layout->shadow,
                                     Scalars(tensor.dtype, tensor.elements())));
  }
  while (placement_.gpu == nullptr && first.tracks.size() < tracks_) {
    EMA_ASSIGN_OR_RETURN(const std::shared_ptr<Buffer> buffer, first.pool->Acquire());
    std::memcpy(buffer->data(), first.tracks[0].data(), first.layout->track_bytes);
    first.tracks.push_back({buffer});
  }
  return first;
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
  } else if (widens_) {
    EMA_ASSIGN_OR_RETURN(received_, Widen());
  } else {
    EMA_ASSIGN_OR_RETURN(received_, ChangeRules(*placement_.host, received_, rules_,
                                                placement_.gpu != nullptr ? 1 : tracks_));
  }
  EMA_RETURN_IF_ERROR(placement_.PrepareSpares(received_));
  room_.reset();
  return std::move(received_);
}

}  // namespace ema
