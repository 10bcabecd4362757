#include "client/cpp/capture/slot.h"

#include <utility>

#include "common/base/status.h"

namespace ema {
namespace {

absl::StatusOr<Slot::OnGpu> CreateOnGpu(int ordinal, int64_t bytes) {
  EMA_ASSIGN_OR_RETURN(const cuda::Gpu gpu, cuda::Gpu::Open(ordinal));
  Slot::OnGpu part{gpu};
  EMA_ASSIGN_OR_RETURN(part.filled, gpu.NewEvent());
  if (bytes == 0) return part;
  bytes = RoundUp(bytes, cuda::kBlockBytes);
  EMA_ASSIGN_OR_RETURN(const cuda::Memory memory, gpu.Allocate(bytes));
  part.data = memory.get();
  EMA_ASSIGN_OR_RETURN(part.region, SharedRegion::Export(gpu, {part.data, bytes}, memory));
  return part;
}

}  // namespace

absl::StatusOr<std::shared_ptr<Slot>> Slot::Create(const SlotSize& size) {
  auto slot = std::make_shared<Slot>();
  slot->size = size;
  for (const auto& [ordinal, bytes] : size.gpu_bytes) {
    EMA_ASSIGN_OR_RETURN(OnGpu part, CreateOnGpu(ordinal, bytes));
    slot->gpus.emplace(ordinal, std::move(part));
  }
  EMA_ASSIGN_OR_RETURN(slot->region, SharedRegion::Create("ema-staging", size.host_bytes, true));
  EMA_ASSIGN_OR_RETURN(slot->mapping,
                       Mapping::OfFile(slot->region->fd, size.host_bytes, Mapping::Access::kWrite));
  slot->mapping.TakeHugePages();
  slot->mapping.Prefault();
  if (size.page_locked) {
    slot->page_lock = slot->gpus.begin()->second.gpu.Pin(slot->mapping.data(), size.host_bytes);
  }
  return slot;
}

absl::Status Slot::AwaitFilled() const {
  absl::Status status;
  for (const auto& [ordinal, part] : gpus) status.Update(part.gpu.Wait(part.filled));
  return status;
}

absl::StatusOr<bool> Slot::IsFilled() const {
  for (const auto& [ordinal, part] : gpus) {
    EMA_ASSIGN_OR_RETURN(const bool done, part.gpu.IsDone(part.filled));
    if (!done) return false;
  }
  return true;
}

}  // namespace ema
