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
  int64_t all_gpu_bytes() const;

  int64_t host_bytes = kTensorAlignment;
  // For each GPU that tensors are copied from, the bytes that stay on it.
  std::map<int, int64_t> gpu_bytes;
  bool page_locked = false;  // Whether any go from a GPU to the host at the push.
  int64_t aside_bytes = 0;   // What side streams copy.
};

// Memory that the daemon can read.
struct Staging {
  std::shared_ptr<const SharedRegion> region;
  Mapping mapping;
  // Without it, copies from a GPU still work, but are waited for.
  absl::StatusOr<cuda::Handle> page_lock = nullptr;
};

// The memory for one push. Its shared memory holds the commit word, and then tensors.
struct Slot : Staging {
  struct OnGpu {
    cuda::Gpu gpu;
    cuda::Handle filled;  // Recorded after the last copy from this GPU.
    std::shared_ptr<const SharedRegion> region;
    std::byte* data = nullptr;
  };

  // RESOURCE_EXHAUSTED if the host or a GPU has no room. It shares `aside`, if there is one.
  static absl::StatusOr<std::shared_ptr<Slot>> Create(
      const SlotSize& size, std::shared_ptr<const Staging> aside = nullptr);

  // With a GPU's part, this waits for all of that GPU's work.
  ~Slot() { AwaitFilled().IgnoreError(); }

  // Whether every GPU has finished its copies, and so all that the trainer queued before the push.
  absl::StatusOr<bool> IsFilled() const;
  absl::Status AwaitFilled() const;

  SlotSize size;
  std::shared_ptr<const Staging> aside;  // For side streams. All slots of a size take turns in it.
  std::map<int, OnGpu> gpus;
};

}  // namespace ema

#endif  // EMA_CLIENT_CPP_CAPTURE_SLOT_H_
