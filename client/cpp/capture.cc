#include "client/cpp/capture.h"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "common/status.h"

namespace ema {
namespace {

// Waking a second thread pays only for more than this.
constexpr int64_t kChunkElements = int64_t{1} << 19;

static_assert(CommitWord::kBytes <= kTensorAlignment);

bool SameBytes(const StridedView& view, const Slice& slice, const std::byte* staged) {
  const int64_t offset = slice.first * view.element_size;
  const int64_t bytes = slice.count * view.element_size;
  if (view.strides.empty()) return std::memcmp(view.data + offset, staged + offset, bytes) == 0;
  std::vector<std::byte> gathered(bytes);
  Gather(view, slice.first, slice.count, gathered.data());
  return std::memcmp(gathered.data(), staged + offset, bytes) == 0;
}

}  // namespace

absl::StatusOr<std::shared_ptr<Slot>> Slot::Create(int64_t bytes) {
  auto slot = std::make_shared<Slot>();
  EMA_ASSIGN_OR_RETURN(slot->region, SharedRegion::Create("ema-staging", bytes, true));
  EMA_ASSIGN_OR_RETURN(slot->mapping,
                       Mapping::OfFile(slot->region->fd, bytes, Mapping::Access::kWrite));
  slot->mapping.Prefault();
  return slot;
}

CapturePlan::CapturePlan(const TrackedModel& model,
                         absl::FunctionRef<const LentBlock*(size_t)> block_of)
    : rule_changes(model.rule_changes()),
      slot_offsets(model.manifest().size()),
      chunks(kChunkElements) {
  for (size_t i = 0; i < model.manifest().size(); ++i) {
    const TensorSpec& tensor = model.manifest()[i];
    if (!IsPushed(tensor.rule)) continue;
    if (const LentBlock* block = block_of(i)) {
      const Weight& weight = model.weight(i);
      places.push_back({block->region()->id,
                        block->offset() + (weight.data - block->mapping().data()), tensor.bytes(),
                        weight.strides});
      if (std::count(lent_regions.begin(), lent_regions.end(), block->region()) == 0) {
        lent_regions.push_back(block->region());
      }
      lent.push_back(i);
      lent_bytes += tensor.bytes();
    } else {
      places.push_back({0, slot_bytes, tensor.bytes()});
      staged.push_back(i);
      slot_offsets[i] = slot_bytes;
      slot_bytes += RoundUp(tensor.bytes(), kTensorAlignment);
      chunks.Add(i, tensor.elements());
    }
  }
}

void CapturePlan::Stage(const TrackedModel& model, const Slot& slot, ThreadPool& pool) const {
  pool.ParallelFor(chunks.size(), [&](size_t chunk) {
    for (const Slice& slice : chunks[chunk]) {
      const StridedView view = model.View(slice.tensor);
      Gather(view, slice.first, slice.count,
             slot.mapping.data() + slot_offsets[slice.tensor] + slice.first * view.element_size);
    }
  });
}

std::vector<size_t> CapturePlan::Changed(const TrackedModel& model,
                                         const std::vector<size_t>& tensors, const Slot& slot,
                                         ThreadPool& pool) const {
  Chunks compared(kChunkElements);
  for (const size_t tensor : tensors) compared.Add(tensor, model.manifest()[tensor].elements());
  std::vector<std::atomic<bool>> differs(model.manifest().size());
  pool.ParallelFor(compared.size(), [&](size_t chunk) {
    for (const Slice& slice : compared[chunk]) {
      const std::byte* copy = slot.mapping.data() + slot_offsets[slice.tensor];
      if (!SameBytes(model.View(slice.tensor), slice, copy)) differs[slice.tensor] = true;
    }
  });
  std::vector<size_t> changed = tensors;
  std::erase_if(changed, [&](size_t tensor) { return !differs[tensor]; });
  return changed;
}

}  // namespace ema
