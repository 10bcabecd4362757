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

absl::Status Allocate(Staging& staging, int64_t bytes, const cuda::Gpu* lock_for) {
  EMA_ASSIGN_OR_RETURN(staging.region, SharedRegion::Create("ema-staging", bytes, true));
  EMA_ASSIGN_OR_RETURN(staging.mapping,
                       Mapping::OfFile(staging.region->fd, bytes, Mapping::Access::kWrite));
  staging.mapping.TakeHugePages();
  staging.mapping.Prefault();
  if (lock_for != nullptr) staging.page_lock = lock_for->Pin(staging.mapping.data(), bytes);
  return absl::OkStatus();
}

}  // namespace

int64_t SlotSize::all_gpu_bytes() const {
  int64_t total = 0;
  for (const auto& [gpu, bytes] : gpu_bytes) total += bytes;
  return total;
}

absl::StatusOr<std::shared_ptr<Slot>> Slot::Create(const SlotSize& size,
                                                   std::shared_ptr<const Staging> aside) {
  auto slot = std::make_shared<Slot>();
  slot->size = size;
  for (const auto& [ordinal, bytes] : size.gpu_bytes) {
    EMA_ASSIGN_OR_RETURN(OnGpu part, CreateOnGpu(ordinal, bytes));
    slot->gpus.emplace(ordinal, std::move(part));
  }
  const cuda::Gpu* gpu = slot->gpus.empty() ? nullptr : &slot->gpus.begin()->second.gpu;
  EMA_RETURN_IF_ERROR(Allocate(*slot, size.host_bytes, size.page_locked ? gpu : nullptr));
  if (size.aside_bytes > 0 && !aside) {
    auto own = std::make_shared<Staging>();
    EMA_RETURN_IF_ERROR(Allocate(*own, size.aside_bytes, gpu));
    aside = std::move(own);
  }
  slot->aside = std::move(aside);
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
