#ifndef EMA_CLIENT_CPP_CAPTURE_SLOT_H_
#define EMA_CLIENT_CPP_CAPTURE_SLOT_H_

#include <cstdint>
#include <map>
#include <memory>

#include "absl/status/statusor.h"
#include "client/cpp/connection/local_link.h"
#include "common/cuda/gpu.h"
#include "common/tensor/tensor.h"

namespace ema {

struct SlotSize {
  bool operator==(const SlotSize&) const = default;

  int64_t host_bytes = kTensorAlignment;
  // For each GPU that tensors are copied from, the bytes that stay on it.
  std::map<int, int64_t> gpu_bytes;
  bool page_locked = false;  // Whether any go from a GPU to the host.
};

// The memory for one push. Its shared memory holds the commit word, and then tensors.
struct Slot {
  struct OnGpu {
    cuda::Gpu gpu;
    cuda::Handle filled;  // Recorded after the last copy from this GPU.
    std::shared_ptr<const SharedRegion> region;
    std::byte* data = nullptr;
  };

  // RESOURCE_EXHAUSTED if the host or a GPU has no room.
  static absl::StatusOr<std::shared_ptr<Slot>> Create(const SlotSize& size);

  // With a GPU's part, this waits for all of that GPU's work.
  ~Slot() { AwaitFilled().IgnoreError(); }

  // Whether every GPU has finished its copies, and so all that the trainer queued before the push.
  absl::StatusOr<bool> IsFilled() const;
  absl::Status AwaitFilled() const;

  SlotSize size;
  std::shared_ptr<const SharedRegion> region;
  Mapping mapping;
  // Without it, copies still work, but are waited for.
  absl::StatusOr<cuda::Handle> page_lock = nullptr;
  std::map<int, OnGpu> gpus;
};

}  // namespace ema

#endif  // EMA_CLIENT_CPP_CAPTURE_SLOT_H_
