#include "server/core/snapshot.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_join.h"
#include "common/status.h"

namespace ema {
namespace {

// The tensor as it is stored, under those of its names that are wanted, if there are any.
std::optional<TensorSpec> Select(const Layout& layout, size_t tensor,
                                 const std::vector<std::string>& globs) {
  TensorSpec spec = layout.manifest[tensor];
  spec.dtype = layout.StoredDtype(tensor);
  if (globs.empty()) return spec;
  std::vector<std::string> names = spec.names();
  std::erase_if(names, [&](const std::string& name) { return !MatchesAny(globs, name); });
  if (names.empty() || spec.rule == Rule::kIgnore) return std::nullopt;
  spec.name = names.front();
  spec.aliases.assign(names.begin() + 1, names.end());
  return spec;
}

// The position of `buffer` in the snapshot's list, to which it is added if need be.
size_t IndexIn(HeldSnapshot& snapshot, const std::shared_ptr<const Buffer>& buffer) {
  const auto found = std::find(snapshot.buffers.begin(), snapshot.buffers.end(), buffer);
  if (found != snapshot.buffers.end()) return found - snapshot.buffers.begin();
  snapshot.buffers.push_back(buffer);
  return snapshot.buffers.size() - 1;
}

struct Cast {
  size_t served;  // Its position in the snapshot.
  size_t stored;  // Its position in the layout.
};

absl::Status CastTensors(Device& device, const Version& version, size_t track,
                         const std::vector<Cast>& casts, HeldSnapshot& snapshot) {
  int64_t bytes = 0;
  for (const Cast& cast : casts) {
    snapshot.tensors[cast.served].offset = bytes;
    bytes += RoundUp(snapshot.tensors[cast.served].spec.bytes(), kTensorAlignment);
  }
  EMA_ASSIGN_OR_RETURN(const std::shared_ptr<Buffer> buffer, device.Allocate(bytes));
  buffer->Prefault();
  for (const Cast& cast : casts) {
    HeldSnapshot::Tensor& tensor = snapshot.tensors[cast.served];
    tensor.buffer = IndexIn(snapshot, buffer);
    EMA_RETURN_IF_ERROR(WithContext(
        device.Convert(version.DataOf(track, cast.stored), version.layout->StoredDtype(cast.stored),
                       buffer->data() + tensor.offset, tensor.spec.dtype, tensor.spec.elements()),
        TensorText(tensor.spec.name)));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<HeldSnapshot> HoldSnapshot(Device& device, const Version& version, size_t track,
                                          const SnapshotFilter& filter) {
  if (filter.dtype && !IsFloat(*filter.dtype)) {
    return InvalidError("a snapshot can be cast to float16, bfloat16, float32 or float64, not ",
                        DtypeName(*filter.dtype));
  }
  EMA_ASSIGN_OR_RETURN(const std::shared_ptr<const Buffer> held,
                       version.pool->Hold(version.tracks[track].buffer));
  const Layout& layout = *version.layout;
  HeldSnapshot snapshot{.progress = version.tracks[track].progress};
  std::vector<Cast> casts;
  for (size_t i = 0; i < layout.manifest.size(); ++i) {
    std::optional<TensorSpec> spec = Select(layout, i, filter.names);
    if (!spec) continue;
    HeldSnapshot::Tensor& tensor = snapshot.tensors.emplace_back(std::move(*spec));
    if (tensor.spec.rule == Rule::kIgnore) continue;
    if (filter.dtype && IsFloat(tensor.spec.dtype) && tensor.spec.dtype != *filter.dtype) {
      tensor.spec.dtype = *filter.dtype;
      casts.push_back({snapshot.tensors.size() - 1, i});
      continue;
    }
    tensor.buffer = IndexIn(snapshot, tensor.spec.rule == Rule::kOnce ? version.constants : held);
    tensor.offset = layout.offsets[i];
  }
  if (snapshot.tensors.empty()) {
    return absl::NotFoundError(
        absl::StrCat("no tensor's name matches ", Quoted(absl::StrJoin(filter.names, " or "))));
  }
  if (!casts.empty()) EMA_RETURN_IF_ERROR(CastTensors(device, version, track, casts, snapshot));
  return snapshot;
}

}  // namespace ema
