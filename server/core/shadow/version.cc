#include "server/core/shadow/version.h"

#include <algorithm>
#include <utility>

#include "common/base/status.h"

namespace ema {

int64_t Version::step() const {
  int64_t step = 0;
  for (const TrackVersion& track : tracks) step = std::max(step, track.progress.step);
  return step;
}

std::byte* Version::DataOf(size_t track, size_t tensor) const {
  const bool constant = layout->manifest[tensor].rule == Rule::kOnce;
  return (constant ? constants->data() : tracks[track].data()) + layout->offsets[tensor];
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
  version.pool = BufferPool::Create(device, version.layout->track_bytes);
  version.tracks.resize(tracks);
  for (TrackVersion& track : version.tracks) {
    EMA_ASSIGN_OR_RETURN(track.buffer, version.pool->Acquire());
  }
  return version;
}

absl::StatusOr<Version> AllocateUntouched(HostDevice& host, Layout layout,
                                          const std::vector<TrackProgress>& tracks,
                                          std::shared_ptr<const Buffer> constants) {
  const int64_t constant_bytes = constants ? 0 : layout.constant_bytes;
  EMA_RETURN_IF_ERROR(host.CheckRoom(constant_bytes + std::ssize(tracks) * layout.track_bytes));
  if (!constants) {
    EMA_ASSIGN_OR_RETURN(std::unique_ptr<Buffer> buffer, host.Allocate(constant_bytes));
    buffer->TakeHugePages();
    constants = std::move(buffer);
  }
  EMA_ASSIGN_OR_RETURN(Version version, AllocateVersion(host, std::move(layout), 0, constants));
  version.pool->SetReserve(static_cast<int>(tracks.size()));
  EMA_RETURN_IF_ERROR(version.pool->Replenish());
  version.pool->SetReserve(0);
  for (const TrackProgress& progress : tracks) {
    EMA_ASSIGN_OR_RETURN(std::shared_ptr<Buffer> buffer, version.pool->Acquire());
    buffer->TakeHugePages();
    version.tracks.push_back({std::move(buffer), progress});
  }
  return version;
}

Version HollowVersion(HostDevice& host, const Layout& layout,
                      const std::vector<TrackProgress>& tracks) {
  const auto sizes = std::make_shared<Layout>(Manifest(), layout.shadow);
  sizes->track_bytes = layout.track_bytes;
  Version version{sizes, BufferPool::Create(host, layout.track_bytes)};
  for (const TrackProgress& progress : tracks) version.tracks.push_back({nullptr, progress});
  return version;
}

absl::Status CopyTensor(HostDevice& host, const TensorPlace& from, const TensorPlace& to) {
  const Layout& layout = *to.version.layout;
  Conversion copy{from.version.DataOf(from.track, from.tensor),
                  ScalarDtype(from.version.layout->StoredDtype(from.tensor)),
                  to.version.DataOf(to.track, to.tensor),
                  ScalarDtype(layout.StoredDtype(to.tensor))};
  if (copy.from_dtype == copy.to_dtype) copy.from_dtype = copy.to_dtype = Dtype::kUInt8;
  copy.elements = layout.StoredBytes(to.tensor) / DtypeSize(copy.to_dtype);
  EMA_ASSIGN_OR_RETURN(const std::optional<size_t> overflow, host.CopyOut({&copy, 1}));
  if (!overflow) return absl::OkStatus();
  const TensorSpec& tensor = layout.manifest[to.tensor];
  return InvalidError(TensorText(tensor.name), ": a value overflows ", DtypeName(copy.to_dtype),
                      tensor.rule == Rule::kAverage ? "; use a float64 shadow" : "");
}

std::vector<Rule> RulesOf(const Manifest& manifest) {
  std::vector<Rule> rules(manifest.size());
  std::ranges::transform(manifest, rules.begin(), &TensorSpec::rule);
  return rules;
}

absl::StatusOr<Version> ChangeRules(HostDevice& host, const Version& from,
                                    const std::vector<Rule>& rules, size_t tracks) {
  Manifest manifest = from.layout->manifest;
  bool same_constants = true;
  for (size_t i = 0; i < manifest.size(); ++i) {
    TensorSpec& tensor = manifest[i];
    if (rules[i] == tensor.rule) continue;
    same_constants &= tensor.rule != Rule::kOnce;
    const bool finite = HostDevice::AllFinite(from.DataOf(0, i), tensor.dtype, tensor.elements());
    tensor.rule = finite ? rules[i] : Rule::kMask;
  }
  EMA_ASSIGN_OR_RETURN(
      Version to, AllocateVersion(host, Layout(std::move(manifest), from.layout->shadow), tracks,
                                  same_constants ? from.constants : nullptr));
  for (size_t track = 0; track < tracks; ++track) {
    const size_t source = track < from.tracks.size() ? track : 0;
    to.tracks[track].progress = from.tracks[source].progress;
    for (size_t i = 0; i < rules.size(); ++i) {
      const bool new_constant = rules[i] == Rule::kOnce && track == 0 && !same_constants;
      if (!IsPushed(rules[i]) && !new_constant) continue;
      EMA_RETURN_IF_ERROR(CopyTensor(host, {from, source, i}, {to, track, i}));
    }
  }
  return to;
}

}  // namespace ema
