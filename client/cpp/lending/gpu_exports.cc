#include "client/cpp/lending/gpu_exports.h"

#include <utility>

#include "common/base/status.h"

namespace ema {

bool GpuExports::CanExport(size_t tensor) const {
  const Weight& weight = model_.weight(tensor);
  const absl::StatusOr<cuda::Gpu> gpu = cuda::Gpu::Open(weight.gpu);
  return gpu.ok() && gpu->CanExport(weight.data);
}

absl::StatusOr<Route> GpuExports::Lend(size_t tensor) {
  const Weight& weight = model_.weight(tensor);
  EMA_ASSIGN_OR_RETURN(const cuda::Gpu gpu, cuda::Gpu::Open(weight.gpu));
  EMA_ASSIGN_OR_RETURN(const cuda::Range allocation, gpu.AllocationOf(weight.data));
  Route route{Route::Kind::kLend, nullptr, weight.data - allocation.data};
  if (*model_.Extent(tensor) > allocation.size - route.offset) {
    return InvalidError("it reaches past the end of its allocation");
  }
  if (const auto known = exports_.find(allocation.data); known != exports_.end()) {
    route.region = known->second.region.lock();
  }
  if (route.region) return route;
  EMA_ASSIGN_OR_RETURN(const uint64_t id, gpu.AllocationId(allocation.data));
  EMA_ASSIGN_OR_RETURN(std::shared_ptr<const void> owner, model_.KeepAllocated({tensor}));
  if (!owner) return InvalidError("its source cannot keep its memory from being freed");
  EMA_ASSIGN_OR_RETURN(route.region, SharedRegion::Export(gpu, allocation, std::move(owner)));
  exports_.insert_or_assign(allocation.data, Exported{gpu, id, route.region});
  return route;
}

std::set<uint64_t> GpuExports::TakeFreed() {
  std::set<uint64_t> freed;
  std::erase_if(exports_, [&](const auto& entry) {
    const auto& [base, exported] = entry;
    const std::shared_ptr<const SharedRegion> region = exported.region.lock();
    if (!region) return true;
    const absl::StatusOr<uint64_t> id = exported.gpu.AllocationId(base);
    return (!id.ok() || *id != exported.allocation_id) && freed.insert(region->id).second;
  });
  return freed;
}

}  // namespace ema
