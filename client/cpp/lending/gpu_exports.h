#ifndef EMA_CLIENT_CPP_LENDING_GPU_EXPORTS_H_
#define EMA_CLIENT_CPP_LENDING_GPU_EXPORTS_H_

#include <map>
#include <memory>
#include <set>

#include "absl/status/statusor.h"
#include "client/cpp/capture/capture_plan.h"

namespace ema {

// Lends weights on a GPU where they lie, by exporting the allocations that hold them. Tensors of
// one allocation share its region, which keeps it from being freed. For one thread.
class GpuExports {
 public:
  // `model` outlives it.
  explicit GpuExports(const TrackedModel& model) : model_(model) {}

  // Whether the tensor's allocator makes memory that has IPC handles.
  bool CanExport(size_t tensor) const;

  absl::StatusOr<Route> Lend(size_t tensor);

  // The regions whose allocation was freed all the same, as by resizing a storage to 0. Another may
  // now have its address, and the daemon would go on reading the old one. Each is returned once.
  std::set<uint64_t> TakeFreed();

 private:
  struct Exported {
    cuda::Gpu gpu;
    uint64_t allocation_id;
    std::weak_ptr<const SharedRegion> region;
  };

  const TrackedModel& model_;
  std::map<const std::byte*, Exported> exports_;  // By base address.
};

}  // namespace ema

#endif  // EMA_CLIENT_CPP_LENDING_GPU_EXPORTS_H_
