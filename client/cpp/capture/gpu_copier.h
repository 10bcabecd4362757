// Copies weights that are on GPUs, in the order of the trainer's own streams.

#ifndef EMA_CLIENT_CPP_CAPTURE_GPU_COPIER_H_
#define EMA_CLIENT_CPP_CAPTURE_GPU_COPIER_H_

#include <map>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/capture/capture_plan.h"
#include "client/cpp/capture/side_stream.h"

namespace ema {

// For one thread.
class GpuCopier {
 public:
  // `model` outlives it.
  explicit GpuCopier(const TrackedModel& model) : model_(model) {}

  // Whether the trainer is capturing a CUDA graph, so that what it queues does not run.
  absl::StatusOr<bool> IsCapturing();

  // Queues the plan's copies behind the trainer's work, and the slot's events behind those. It
  // waits for nothing. Side streams issue theirs later, with `permit`, and the result says when
  // they have.
  absl::StatusOr<std::vector<SideStream::Issued>> Start(const CapturePlan& plan,
                                                        const std::shared_ptr<const Slot>& slot,
                                                        const SideStream::Permit* permit);

  // Has the side streams issue all their copies now.
  void Flush();

  // Puts the trainer's later work behind the side streams' copies.
  absl::Status Fence(const CapturePlan& plan, const Slot& slot);

  // These two wait for the trainer's work. `tensors` were copied to the slot's shared memory.
  absl::StatusOr<std::vector<size_t>> Changed(const CapturePlan& plan,
                                              const std::vector<size_t>& tensors, const Slot& slot);
  absl::Status Download(size_t tensor, std::byte* host);

 private:
  struct Lane {
    cuda::Gpu gpu;
    cuda::Handle reached;                     // Marks a point in the trainer's stream.
    std::unique_ptr<SideStream> side_stream;  // From the first loan on.
  };

  absl::StatusOr<Lane*> LaneOf(int ordinal);
  absl::Status CopyNow(int ordinal, std::byte* host, const std::byte* from, int64_t bytes);
  absl::Status CopyOnStream(int ordinal, const CapturePlan& plan, const Slot& slot,
                            cuda::Stream stream);
  absl::StatusOr<SideStream::Issued> CopyAside(int ordinal, const CapturePlan& plan,
                                               const std::shared_ptr<const Slot>& slot,
                                               const SideStream::Permit& permit,
                                               cuda::Stream after);

  const TrackedModel& model_;
  std::map<int, Lane> lanes_;
};

}  // namespace ema

#endif  // EMA_CLIENT_CPP_CAPTURE_GPU_COPIER_H_
