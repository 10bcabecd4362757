#include "server/core/version.h"

#include <utility>

#include "common/status.h"

namespace ema {
namespace {

absl::Status MoveTensor(Device& device, const Version& from, size_t from_track, const Version& to,
                        size_t to_track, size_t tensor) {
  const std::byte* source = from.DataOf(from_track, tensor);
  std::byte* target = to.DataOf(to_track, tensor);
  const Dtype old_type = ScalarDtype(from.layout->StoredDtype(tensor));
  const Dtype new_type = ScalarDtype(to.layout->StoredDtype(tensor));
  const int64_t bytes = to.layout->StoredBytes(tensor);
  if (old_type == new_type) {
    return device.Convert(source, Dtype::kUInt8, target, Dtype::kUInt8, bytes);
  }
  absl::Status status =
      device.Convert(source, old_type, target, new_type, bytes / DtypeSize(new_type));
  if (!absl::IsInvalidArgument(status)) return status;
  return InvalidError(TensorText(to.layout->manifest[tensor].name), ": ", status.message(),
                      "; use a float64 shadow");
}

}  // namespace

const Buffer& Version::BufferOf(size_t track, size_t tensor) const {
  return layout->manifest[tensor].rule == Rule::kOnce ? *constants : *tracks[track].buffer;
}

std::byte* Version::DataOf(size_t track, size_t tensor) const {
  return BufferOf(track, tensor).data() + layout->offsets[tensor];
}

absl::StatusOr<Version> AllocateVersion(Device& device, Layout layout, size_t tracks,
                                        std::shared_ptr<const Buffer> constants) {
  Version version{.layout = std::make_shared<const Layout>(std::move(layout)),
                  .constants = std::move(constants)};
  if (!version.constants) {
    EMA_ASSIGN_OR_RETURN(std::unique_ptr<Buffer> buffer,
                         device.Allocate(version.layout->constant_bytes));
    buffer->Prefault();
    version.constants = std::move(buffer);
  }
  version.pool = std::make_shared<BufferPool>(device, version.layout->track_bytes,
                                              static_cast<int>(2 * tracks));
  version.tracks.resize(tracks);
  for (TrackVersion& track : version.tracks) {
    EMA_ASSIGN_OR_RETURN(track.buffer, version.pool->Acquire());
  }
  return version;
}

absl::StatusOr<Version> ChangeRules(Device& device, const Version& from,
                                    const std::vector<Rule>& rules, size_t tracks) {
  Manifest manifest = from.layout->manifest;
  bool same_constants = true;
  for (size_t i = 0; i < manifest.size(); ++i) {
    TensorSpec& tensor = manifest[i];
    if (rules[i] == tensor.rule) continue;
    same_constants &= tensor.rule != Rule::kOnce;
    const bool finite = device.AllFinite(from.DataOf(0, i), tensor.dtype, tensor.elements());
    tensor.rule = finite ? rules[i] : Rule::kMask;
  }
  EMA_ASSIGN_OR_RETURN(
      Version to, AllocateVersion(device, Layout(std::move(manifest), from.layout->shadow), tracks,
                                  same_constants ? from.constants : nullptr));
  for (size_t track = 0; track < tracks; ++track) {
    const size_t source = track < from.tracks.size() ? track : 0;
    to.tracks[track].progress = from.tracks[source].progress;
    for (size_t i = 0; i < rules.size(); ++i) {
      const bool new_constant = rules[i] == Rule::kOnce && track == 0 && !same_constants;
      if (!IsPushed(rules[i]) && !new_constant) continue;
      EMA_RETURN_IF_ERROR(MoveTensor(device, from, source, to, track, i));
    }
  }
  return to;
}

}  // namespace ema
