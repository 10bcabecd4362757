#include "server/core/shadow/snapshot.h"

#include <algorithm>
#include <utility>

#include "common/base/status.h"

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
size_t IndexIn(ServedSnapshot& snapshot, const std::shared_ptr<const Buffer>& buffer) {
  const auto found = std::find(snapshot.buffers.begin(), snapshot.buffers.end(), buffer);
  if (found != snapshot.buffers.end()) return found - snapshot.buffers.begin();
  snapshot.buffers.push_back(buffer);
  return snapshot.buffers.size() - 1;
}

absl::StatusOr<std::unique_ptr<Buffer>> Allocate(HostDevice& host, int64_t bytes,
                                                 MemoryBudget* budget) {
  const absl::StatusOr<Claim> room = budget != nullptr ? budget->Reserve(bytes) : Claim();
  EMA_RETURN_IF_ERROR(room.status());
  return host.Allocate(bytes);
}

}  // namespace

absl::StatusOr<PendingSnapshot> PendingSnapshot::Prepare(HostDevice& host, const Version& version,
                                                         size_t track, const SnapshotFilter& filter,
                                                         bool pin) {
  EMA_RETURN_IF_ERROR(ValidateCast(filter.dtype));
  PendingSnapshot pending;
  MemoryBudget* budget = filter.past_budget ? nullptr : &host.budget();
  if (pin) {
    EMA_ASSIGN_OR_RETURN(pending.pinned_, version.pool->Pin(version.tracks[track].buffer, budget));
  }
  const Layout& layout = *version.layout;
  ServedSnapshot& snapshot = pending.snapshot_;
  std::vector<Copy> from_constants;
  int64_t copied_bytes = 0;
  uint32_t matches = 0;
  for (size_t i = 0; i < layout.manifest.size(); ++i) {
    std::optional<TensorSpec> spec = Select(layout, i, filter.names);
    if (!spec || (!filter.positions.empty() && !filter.positions.contains(matches++))) continue;
    ServedSnapshot::Tensor& tensor = snapshot.tensors.emplace_back(std::move(*spec));
    if (tensor.spec.rule == Rule::kIgnore) continue;
    const Dtype stored = tensor.spec.dtype;
    if (filter.dtype && IsFloat(stored)) tensor.spec.dtype = *filter.dtype;
    const bool constant = tensor.spec.rule == Rule::kOnce;
    if (tensor.spec.dtype == stored && (constant || pin)) {
      tensor.buffer = IndexIn(snapshot, constant ? version.constants : pending.pinned_);
      tensor.offset = layout.offsets[i];
      continue;
    }
    (constant ? from_constants : pending.from_track_)
        .push_back({snapshot.tensors.size() - 1, version.DataOf(track, i), stored});
    tensor.offset = copied_bytes;
    copied_bytes += RoundUp(tensor.spec.bytes(), kTensorAlignment);
  }
  if (snapshot.tensors.empty() && !filter.may_be_empty) return NoTensorMatches(filter.names);
  if (from_constants.empty() && pending.from_track_.empty()) return pending;

  absl::StatusOr<std::unique_ptr<Buffer>> buffer = Allocate(host, copied_bytes, budget);
  EMA_RETURN_IF_ERROR(WithContext(buffer.status(), "there is no room for a snapshot"));
  (*buffer)->Prefault();
  const size_t index = IndexIn(snapshot, *std::move(buffer));
  for (const auto* copies : {&from_constants, &pending.from_track_}) {
    for (const Copy& copy : *copies) snapshot.tensors[copy.served].buffer = index;
  }
  EMA_RETURN_IF_ERROR(pending.Make(host, from_constants));
  return pending;
}

absl::StatusOr<ServedSnapshot> PendingSnapshot::Finish(Device& device) && {
  EMA_RETURN_IF_ERROR(Make(device, from_track_));
  return std::move(snapshot_);
}

absl::Status PendingSnapshot::Make(Device& device, const std::vector<Copy>& copies) const {
  std::vector<Conversion> conversions;
  conversions.reserve(copies.size());
  for (const Copy& copy : copies) {
    const auto& [spec, buffer, offset] = snapshot_.tensors[copy.served];
    std::byte* to = snapshot_.buffers[buffer]->data() + offset;
    conversions.push_back(
        spec.dtype == copy.from_dtype
            ? Conversion{copy.from, Dtype::kUInt8, to, Dtype::kUInt8, spec.bytes()}
            : Conversion{copy.from, copy.from_dtype, to, spec.dtype, spec.elements()});
  }
  EMA_ASSIGN_OR_RETURN(const std::optional<size_t> overflow, device.CopyOut(conversions));
  if (!overflow) return absl::OkStatus();
  const TensorSpec& spec = snapshot_.tensors[copies[*overflow].served].spec;
  return InvalidError(TensorText(spec.name), ": a value overflows ", DtypeName(spec.dtype));
}

}  // namespace ema
