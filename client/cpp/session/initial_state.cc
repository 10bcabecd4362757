#include "client/cpp/session/initial_state.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "absl/strings/str_join.h"
#include "client/cpp/capture/gpu_copier.h"
#include "common/base/status.h"
#include "common/protocol/layout.h"
#include "common/tensor/addition.h"

namespace ema {
namespace {

using SavedTensors = std::unordered_map<std::string, const SnapshotTensor*>;

SavedTensors ByName(const Snapshot& saved) {
  SavedTensors tensors;
  for (const SnapshotTensor& tensor : saved.tensors) {
    if (tensor.spec.rule == Rule::kIgnore) continue;
    for (std::string& name : tensor.spec.names()) tensors.emplace(std::move(name), &tensor);
  }
  return tensors;
}

// As a snapshot has it under `rule`.
TensorSpec Stored(TensorSpec tensor, Rule rule, Dtype shadow) {
  if (rule == Rule::kAverage) tensor.dtype = AverageDtype(tensor.dtype, shadow);
  return tensor;
}

// What a changed model's tensor goes on from, or null.
const SnapshotTensor* FindKept(const SavedTensors& saved, const TensorSpec& tensor, Dtype shadow) {
  for (const std::string& name : tensor.names()) {
    const auto found = saved.find(name);
    if (found == saved.end()) continue;
    const TensorSpec& old = found->second->spec;
    if (old.rule == Rule::kOnce && tensor.rule == Rule::kOnce) continue;
    if (old.rule == Rule::kAverage && !CanAverage(tensor.dtype)) continue;
    if (CheckSameType(old, Stored(tensor, old.rule, shadow)).ok()) return found->second;
  }
  return nullptr;
}

// Turns a tensor's weights into its first average. Ones that are not finite make it a mask.
absl::Status StartAverage(TensorSpec& tensor, StreamedTensor& data, Dtype shadow,
                          std::vector<Mapping>& memory) {
  if (tensor.rule != Rule::kAverage || tensor.elements() == 0) return absl::OkStatus();
  std::vector<std::byte> values(tensor.bytes());
  Gather(data.view, 0, tensor.elements(), values.data());
  const Addition to_zeros{tensor.dtype, values};
  if (!AllFinite(to_zeros)) {
    tensor.rule = Rule::kMask;
    return absl::OkStatus();
  }
  const TensorSpec average = Stored(tensor, tensor.rule, shadow);
  EMA_ASSIGN_OR_RETURN(memory.emplace_back(), Mapping::Anonymous(average.bytes()));
  Add(average, to_zeros, memory.back().data());
  data = {{memory.back().data(), 1}, average.bytes()};
  return absl::OkStatus();
}

// Adds one saved track's data. The first track also settles the rules.
absl::Status AddTrack(const Snapshot& saved, Dtype shadow, InitialState& initial) {
  const bool first = initial.tracks.empty();
  SavedTensors unused = ByName(saved);
  for (TensorSpec& tensor : initial.manifest) {
    const auto entry = unused.extract(tensor.name);
    for (const std::string& alias : tensor.aliases) unused.erase(alias);
    if (tensor.rule == Rule::kIgnore) continue;
    if (!entry) return MismatchError(TensorText(tensor.name), " is not in the saved state");
    const SnapshotTensor& found = *entry.mapped();
    if (first) tensor.rule = found.spec.rule;
    if (tensor.rule == Rule::kAverage && !CanAverage(tensor.dtype)) {
      return MismatchError(TensorText(tensor.name), " has dtype ", tensor.dtype_name(),
                           ", but was saved as an average");
    }
    const TensorSpec expected = Stored(tensor, tensor.rule, shadow);
    EMA_RETURN_IF_ERROR(WithContext(CheckSameType(found.spec, expected), "in the saved state"));
    if (first || tensor.rule != Rule::kOnce) {
      initial.data.push_back({{found.data, 1}, found.spec.bytes()});
    }
  }
  if (!unused.empty()) {
    return MismatchError(TensorText(std::min_element(unused.begin(), unused.end())->first),
                         " is in the saved state, but not in the model");
  }
  initial.tracks.push_back(saved.progress);
  return absl::OkStatus();
}

}  // namespace

std::map<size_t, StreamedTensor> InitialState::Pushed() const {
  std::map<size_t, StreamedTensor> pushed;
  auto next = data.begin();
  for (size_t i = 0; i < manifest.size(); ++i) {
    if (IsPushed(manifest[i].rule)) pushed.emplace(i, *next);
    if (manifest[i].rule != Rule::kIgnore) ++next;
  }
  return pushed;
}

absl::StatusOr<InitialState> FromWeights(const TrackedModel& model) {
  InitialState initial{model.manifest()};
  std::vector<size_t> sent;
  int64_t gpu_bytes = 0;
  for (size_t i = 0; i < initial.manifest.size(); ++i) {
    if (initial.manifest[i].rule == Rule::kIgnore) continue;
    sent.push_back(i);
    if (model.weight(i).gpu != kOnHost) gpu_bytes += *model.Extent(i);
  }
  EMA_RETURN_IF_ERROR(model.PrepareToRead(sent));
  if (gpu_bytes > 0) {
    EMA_RETURN_IF_ERROR(
        WithContext(CheckMemoryAvailable(gpu_bytes), "cannot register the weights"));
    EMA_ASSIGN_OR_RETURN(initial.memory.emplace_back(), Mapping::Anonymous(gpu_bytes));
    initial.memory.back().Prefault();
  }
  std::byte* next = gpu_bytes > 0 ? initial.memory.back().data() : nullptr;
  GpuCopier copier(model);
  for (const size_t i : sent) {
    StridedView view = model.View(i);
    if (model.weight(i).gpu != kOnHost) {
      EMA_RETURN_IF_ERROR(copier.Download(i, next));
      view.data = std::exchange(next, next + *model.Extent(i));
    }
    initial.data.push_back({view, initial.manifest[i].elements()});
  }
  return initial;
}

absl::StatusOr<InitialState> FromChangedModel(const TrackerState& state, const TrackedModel& model,
                                              Dtype shadow) {
  EMA_ASSIGN_OR_RETURN(InitialState initial, FromWeights(model));
  std::vector<StreamedTensor> present = std::exchange(initial.data, {});
  initial.step = state.step;
  initial.samples = state.samples;
  for (const TrackerState::Track& track : state.tracks) {
    const bool first = initial.tracks.empty();
    const SavedTensors saved = ByName(track.snapshot);
    auto next = present.begin();
    for (size_t i = 0; i < initial.manifest.size(); ++i) {
      TensorSpec& tensor = initial.manifest[i];
      if (tensor.rule == Rule::kIgnore) continue;
      StreamedTensor& data = *next++;
      if (const SnapshotTensor* kept = FindKept(saved, model.manifest()[i], shadow)) {
        tensor.rule = kept->spec.rule;
        data = {{kept->data, 1}, kept->spec.bytes()};
      } else if (first) {
        EMA_RETURN_IF_ERROR(StartAverage(tensor, data, shadow, initial.memory));
      }
      if (first || tensor.rule != Rule::kOnce) initial.data.push_back(data);
    }
    initial.tracks.push_back(track.snapshot.progress);
    initial.lineage = track.snapshot.lineage;
  }
  return initial;
}

absl::StatusOr<InitialState> FromKeptVersion(const KeptVersion& version, const Manifest& manifest,
                                             Dtype shadow) {
  const Layout layout(manifest, shadow);
  InitialState initial{.manifest = manifest, .tracks = version.tracks};
  if (version.buffers.size() != version.tracks.size() + 1) {
    return absl::InternalError("the daemon sent a version with too few buffers");
  }
  for (const Fd& buffer : version.buffers) {
    const size_t mapped = initial.memory.size();
    const int64_t bytes =
        std::max<int64_t>(mapped == 0 ? layout.constant_bytes
                                      : version.places[mapped - 1].offset + layout.track_bytes,
                          1);
    EMA_RETURN_IF_ERROR(CheckSealedMemfd(buffer, bytes));
    EMA_ASSIGN_OR_RETURN(initial.memory.emplace_back(),
                         Mapping::OfFile(buffer, bytes, Mapping::Access::kPrivate));
  }
  for (size_t track = 0; track < version.tracks.size(); ++track) {
    const auto& [offset, rate] = version.places[track];
    for (size_t i = 0; i < manifest.size(); ++i) {
      const bool constant = manifest[i].rule == Rule::kOnce;
      if (constant ? track > 0 : !IsPushed(manifest[i].rule) || rate) continue;
      const std::byte* buffer =
          constant ? initial.memory[0].data() : initial.memory[track + 1].data() + offset;
      initial.data.push_back({{buffer + layout.offsets[i], 1}, layout.StoredBytes(i)});
    }
  }
  return initial;
}

absl::StatusOr<InitialState> FromSavedState(const TrackerState& state, const Manifest& manifest,
                                            const TrackerOptions& options, const Notify& notify) {
  InitialState initial{.manifest = manifest, .step = state.step, .samples = state.samples};
  for (const TrackSpec& track : options.tracks) {
    const auto saved = std::find_if(state.tracks.begin(), state.tracks.end(), [&](const auto& one) {
      return one.snapshot.track == track.name;
    });
    if (saved == state.tracks.end() || state.tracks.size() != options.tracks.size()) {
      const auto name = [](std::string* out, const TrackerState::Track& one) {
        absl::StrAppend(out, Quoted(one.snapshot.track));
      };
      return MismatchError("the saved state has the tracks ",
                           absl::StrJoin(state.tracks, ", ", name), ", and this tracker has ",
                           TrackNamesText(options.tracks));
    }
    EMA_RETURN_IF_ERROR(AddTrack(saved->snapshot, options.shadow_dtype, initial));
    initial.lineage = saved->snapshot.lineage;
    const std::string now = ScheduleText(track.schedule);
    if (!saved->schedule.empty() && now != saved->schedule) {
      notify(Notice::Kind::kWarning, absl::StrCat("track ", Quoted(track.name), " followed ",
                                                  saved->schedule, " and goes on with ", now));
    }
  }
  return initial;
}

}  // namespace ema
