#include "server/core/shadow/snapshot.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "absl/functional/function_ref.h"
#include "common/base/status.h"

namespace ema {
namespace {

constexpr int64_t kAll = std::numeric_limits<int64_t>::max();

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

// Calls `use` with the position and the stored spec of each tensor that `filter` asks for.
void ForSelected(const Layout& layout, const SnapshotFilter& filter,
                 absl::FunctionRef<void(size_t, TensorSpec)> use) {
  uint32_t matches = 0;
  for (size_t i = 0; i < layout.manifest.size(); ++i) {
    std::optional<TensorSpec> spec = Select(layout, i, filter.names);
    if (!spec || (!filter.positions.empty() && !filter.positions.contains(matches++))) continue;
    use(i, *std::move(spec));
  }
}

void Cast(TensorSpec& tensor, const SnapshotFilter& filter) {
  if (filter.dtype && IsFloat(tensor.dtype)) tensor.dtype = *filter.dtype;
}

// A file's header leaves its data aligned to 8 bytes, which is too little for complex128.
bool CanShare(const Buffer& buffer, const ServedSnapshot::Tensor& tensor,
              const SnapshotFilter& filter) {
  return !buffer.IsFile() ||
         (filter.takes_files && tensor.offset % tensor.spec.element_size() == 0);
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

bool IsSmallerAsCopy(const Layout& layout, const SnapshotFilter& filter) {
  if (!filter.dtype && filter.names.empty() && filter.positions.empty()) return false;
  int64_t bytes = 0;
  ForSelected(layout, filter, [&](size_t /*tensor*/, TensorSpec spec) {
    Cast(spec, filter);
    if (IsPushed(spec.rule)) bytes += spec.bytes();
  });
  return bytes < layout.track_bytes / 4 * 3;
}

absl::Status NoRoomForSnapshot(const absl::Status& status) {
  return WithContext(status, "there is no room for a snapshot");
}

absl::StatusOr<PendingSnapshot> PendingSnapshot::Prepare(HostDevice& host, const Version& version,
                                                         size_t track, const SnapshotFilter& filter,
                                                         bool is_pinned) {
  EMA_RETURN_IF_ERROR(ValidateCast(filter.dtype));
  PendingSnapshot pending;
  const Layout& layout = *version.layout;
  const TrackVersion& source = version.tracks[track];
  ServedSnapshot& snapshot = pending.snapshot_;
  std::vector<Copy> from_constants;
  int64_t copied_bytes = 0;
  ForSelected(layout, filter, [&](size_t i, TensorSpec spec) {
    ServedSnapshot::Tensor& tensor = snapshot.tensors.emplace_back(std::move(spec));
    if (tensor.spec.rule == Rule::kIgnore) return;
    const Dtype stored = tensor.spec.dtype;
    Cast(tensor.spec, filter);
    const bool constant = tensor.spec.rule == Rule::kOnce;
    const std::shared_ptr<const Buffer>& own = constant ? version.constants : source.buffer;
    tensor.offset = (constant ? 0 : source.offset) + layout.offsets[i];
    if (tensor.spec.dtype == stored && (constant || is_pinned) && CanShare(*own, tensor, filter)) {
      tensor.buffer = IndexIn(snapshot, own);
      return;
    }
    (constant ? from_constants : pending.from_track_)
        .push_back({snapshot.tensors.size() - 1, layout.offsets[i], stored});
    tensor.offset = copied_bytes;
    copied_bytes += RoundUp(tensor.spec.bytes(), kTensorAlignment);
  });
  if (snapshot.tensors.empty() && !filter.may_be_empty) return NoTensorMatches(filter.names);
  if (from_constants.empty() && pending.from_track_.empty()) return pending;

  absl::StatusOr<std::unique_ptr<Buffer>> buffer =
      Allocate(host, copied_bytes, filter.past_budget ? nullptr : &host.budget());
  EMA_RETURN_IF_ERROR(NoRoomForSnapshot(buffer.status()));
  (*buffer)->Prefault();
  const size_t index = IndexIn(snapshot, *std::move(buffer));
  for (const auto* copies : {&from_constants, &pending.from_track_}) {
    for (const Copy& copy : *copies) snapshot.tensors[copy.served].buffer = index;
  }
  EMA_RETURN_IF_ERROR(pending.Make(host, from_constants, version.constants->data(), kAll).status());
  pending.Rewind();
  return pending;
}

absl::StatusOr<bool> PendingSnapshot::CopySome(Device& device, const TrackVersion& track,
                                               int64_t elements) {
  return Make(device, from_track_, track.data(), elements);
}

absl::StatusOr<ServedSnapshot> PendingSnapshot::Finish(Device& device,
                                                       const TrackVersion& track) && {
  EMA_RETURN_IF_ERROR(CopySome(device, track, kAll).status());
  return std::move(snapshot_);
}

absl::StatusOr<bool> PendingSnapshot::Make(Device& device, const std::vector<Copy>& copies,
                                           const std::byte* from, int64_t elements) {
  const size_t begun_at = next_;
  std::vector<Conversion> conversions;
  while (next_ < copies.size() && elements > 0) {
    const Copy& copy = copies[next_];
    const auto& [spec, buffer, offset] = snapshot_.tensors[copy.served];
    const bool moves = spec.dtype == copy.from_dtype;
    const Dtype from_dtype = moves ? Dtype::kUInt8 : copy.from_dtype;
    const Dtype to_dtype = moves ? Dtype::kUInt8 : spec.dtype;
    const int64_t left = (moves ? spec.bytes() : spec.elements()) - first_;
    const int64_t count = std::min(left, elements);
    conversions.push_back(
        {from + copy.offset + first_ * DtypeSize(from_dtype), from_dtype,
         snapshot_.buffers[buffer]->data() + offset + first_ * DtypeSize(to_dtype), to_dtype,
         count});
    elements -= count;
    first_ = count == left ? 0 : first_ + count;
    next_ += count == left ? 1 : 0;
  }
  EMA_ASSIGN_OR_RETURN(const std::optional<size_t> overflow, device.CopyOut(conversions));
  if (!overflow) return next_ == copies.size();
  const TensorSpec& spec = snapshot_.tensors[copies[begun_at + *overflow].served].spec;
  return InvalidError(TensorText(spec.name), ": a value overflows ", DtypeName(spec.dtype));
}

}  // namespace ema
