#include "ema/snapshot.h"

#include <algorithm>
#include <cstring>
#include <memory_resource>
#include <string_view>
#include <unordered_map>

#include "client/cpp/connection/pull.h"
#include "client/cpp/shards/assembly.h"
#include "common/base/status.h"

namespace ema {
namespace {

absl::Status CheckLoadable(const TensorSpec& served, const TensorSpec& target) {
  if (served.part != target.part) {
    return MismatchError(TensorText(target.name), " is ", PartText(target), " here and ",
                         served.part ? PartText(served) : ShapeText(served.shape),
                         " in the snapshot");
  }
  if (served.shape != target.shape) {
    return MismatchError(TensorText(target.name), " has shape ", ShapeText(target.shape),
                         " here and ", ShapeText(served.shape), " in the snapshot");
  }
  if (served.dtype_name() == target.dtype_name() ||
      (IsFloat(served.dtype) && IsFloat(target.dtype)) ||
      (IsComplex(served.dtype) && IsComplex(target.dtype))) {
    return absl::OkStatus();
  }
  return MismatchError(TensorText(target.name), " has dtype ", target.dtype_name(), " here and ",
                       served.dtype_name(), " in the snapshot");
}

}  // namespace

const SnapshotTensor* Snapshot::Find(const std::string& name) const {
  const auto found = std::ranges::find_if(tensors, [&](const SnapshotTensor& tensor) {
    return tensor.spec.name == name || std::ranges::count(tensor.spec.aliases, name) > 0;
  });
  return found == tensors.end() ? nullptr : &*found;
}

absl::StatusOr<std::vector<const SnapshotTensor*>> Snapshot::Match(const Manifest& targets) const {
  std::pmr::monotonic_buffer_resource arena;
  std::pmr::unordered_map<std::string_view, const SnapshotTensor*> unused(tensors.size(), &arena);
  for (const SnapshotTensor& tensor : tensors) {
    unused.emplace(tensor.spec.name, &tensor);
    for (const std::string& alias : tensor.spec.aliases) unused.emplace(alias, &tensor);
  }
  const auto mismatch = [&](const std::string& name, const char* what) {
    return AboutModel(MismatchError(TensorText(name), what), model);
  };
  std::vector<const SnapshotTensor*> matches;
  for (const TensorSpec& target : targets) {
    const auto entry = unused.extract(target.name);
    if (!entry && !filtered) return mismatch(target.name, " is not in the snapshot");
    const bool served = entry && entry.mapped()->spec.rule != Rule::kIgnore;
    if (served) EMA_RETURN_IF_ERROR(AboutModel(CheckLoadable(entry.mapped()->spec, target), model));
    matches.push_back(served ? entry.mapped() : nullptr);
  }
  if (unused.empty()) return matches;
  for (const SnapshotTensor& tensor : tensors) {
    if (tensor.spec.rule == Rule::kIgnore) continue;
    for (const std::string& name : tensor.spec.names()) {
      if (unused.contains(name))
        return mismatch(name, " is in the snapshot, but not in the target");
    }
  }
  return matches;
}

absl::StatusOr<Snapshot> Snapshot::Fetch(const Manifest& targets) const {
  EMA_RETURN_IF_ERROR(ValidateManifest(targets));
  std::unordered_map<std::string, const TensorSpec*> parts;
  for (const TensorSpec& target : targets) {
    if (target.part) parts.emplace(target.name, &target);
  }
  Snapshot fetched = *this;
  fetched.deferred.reset();
  std::vector<Assembly::Wanted> wanted;
  std::vector<SnapshotTensor*> places;
  for (size_t i = 0; i < tensors.size(); ++i) {
    TensorSpec& spec = fetched.tensors[i].spec;
    if (spec.rule == Rule::kIgnore) continue;
    for (const std::string& name : spec.names()) {
      const auto found = parts.find(name);
      // Match refuses the rest.
      if (found == parts.end() || spec.part || found->second->part->whole != spec.shape) continue;
      spec.shape = found->second->shape;
      spec.part = found->second->part;
    }
    if (!deferred && spec.part == tensors[i].spec.part) continue;
    wanted.push_back({i, spec});
    places.push_back(&fetched.tensors[i]);
  }
  EMA_RETURN_IF_ERROR(AllocateTensors(places));
  const auto copy = [&](size_t i, int64_t offset, absl::string_view bytes) {
    std::memcpy(places[i]->data + offset, bytes.data(), bytes.size());
    return absl::OkStatus();
  };
  if (deferred) EMA_RETURN_IF_ERROR(deferred->Read(wanted, copy));
  for (size_t i = 0; !deferred && i < wanted.size(); ++i) {
    const SnapshotTensor& whole = tensors[wanted[i].tensor];
    EMA_RETURN_IF_ERROR(ForEachOverlap(
        whole.spec, wanted[i].spec, 0,
        {reinterpret_cast<const char*>(whole.data), static_cast<size_t>(whole.spec.bytes())},
        [&](int64_t offset, absl::string_view bytes) { return copy(i, offset, bytes); }));
  }
  return fetched;
}

absl::StatusOr<Snapshot> Snapshot::FetchOne(const std::string& name) const {
  const SnapshotTensor* found = Find(name);
  if (found == nullptr || found->spec.rule == Rule::kIgnore) {
    return AboutModel(MismatchError(TensorText(name), " is not in the snapshot"), model);
  }
  Snapshot one{model, track, run_id, state, progress, /*filtered=*/true, {*found}, behind};
  if (!deferred) return one;
  SnapshotTensor& tensor = one.tensors.front();
  const std::vector<SnapshotTensor*> places = {&tensor};
  EMA_RETURN_IF_ERROR(AllocateTensors(places));
  const Assembly::Wanted wanted{static_cast<size_t>(found - tensors.data()), tensor.spec};
  EMA_RETURN_IF_ERROR(
      deferred->Read({&wanted, 1}, [&](size_t, int64_t offset, absl::string_view bytes) {
        std::memcpy(tensor.data + offset, bytes.data(), bytes.size());
        return absl::OkStatus();
      }));
  return one;
}

}  // namespace ema
