// Where the daemon finds each tensor of a push: in a staging slot, or lent where it lives.

#ifndef EMA_CLIENT_CPP_CAPTURE_CAPTURE_PLAN_H_
#define EMA_CLIENT_CPP_CAPTURE_CAPTURE_PLAN_H_

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "client/cpp/capture/slot.h"
#include "client/cpp/capture/tracked_model.h"
#include "common/os/thread_pool.h"
#include "common/protocol/byte_stream.h"
#include "common/protocol/chunks.h"

namespace ema {

// Whether a slice of a tensor has the bytes of its row-major copy.
bool SameBytes(const StridedView& view, const Slice& slice, const std::byte* staged);

// What can be lent where it lives: to the daemon, or to the thread that makes deltas.
struct Reach {
  bool operator==(const Reach&) const = default;

  bool host = false;
  std::set<int> gpus;
  bool may_read_live = true;  // Otherwise those places are within reach only for copies.
};

// How one tensor gets to the daemon.
struct Route {
  enum class Kind : uint8_t {
    kCopyToHost,  // Into the slot's shared memory, at the push.
    kCopyOnGpu,   // Into the slot's part of its GPU, at the push.
    kLendToCopy,  // From a GPU into the slot's shared memory, by a side stream until the fence.
    kLend,        // The daemon reads it where it lives.
    kSummed,      // SummedWeights keeps it in the slot's shared memory, row-major.
  };

  Kind kind = Kind::kCopyToHost;
  // With kLend:
  std::shared_ptr<const SharedRegion> region;
  int64_t offset = 0;
};

// It serves for as long as the model's generation and the routes stay the same, and does not
// change, so the sending thread can read it.
struct CapturePlan {
  struct Place {
    uint64_t region_id;  // 0 for the slot.
    int gpu;             // Which part of the slot, or kOnHost.
    int64_t offset;
    int64_t element_size;
    int64_t elements;
    std::vector<int64_t> shape;  // Only with strides.
    std::vector<int64_t> strides;
    const std::byte* lent = nullptr;  // Where it lives, if it is lent on the host.
    bool is_aside = false;            // In the slot's part for side streams.
    bool is_checked = false;          // By Stage, for values that are not finite.
  };

  // A tensor on a GPU is copied as it lies, strides and all, since that needs no kernel.
  struct GpuCopy {
    int gpu;
    Route::Kind kind;
    const std::byte* from;
    int64_t bytes;
    int64_t offset;
  };

  CapturePlan(const TrackedModel& model, absl::FunctionRef<Route(size_t)> route_of);

  // Copies the host's tensors that are not lent. The model is still of this plan's generation.
  // Returns whether all that it checks are finite.
  bool Stage(const Slot& slot, ThreadPool& pool) const;

  // The tensors of a push in order. One that is not on the host has no data.
  std::vector<StreamedTensor> Data(const Slot& slot) const;

  // Whether a tensor that was staged can still be compared with its copy.
  bool CanCompare(const TrackedModel& model, size_t tensor) const;

  // Those of the host's `tensors`, which were all staged, whose bytes are no longer the slot's.
  std::vector<size_t> Changed(const TrackedModel& model, const std::vector<size_t>& tensors,
                              const Slot& slot, ThreadPool& pool) const;

  std::vector<Place> places;  // For each tensor that is pushed, in order.
  std::set<std::shared_ptr<const SharedRegion>> lent_regions;
  std::vector<std::pair<size_t, Rule>> rule_changes;
  std::vector<size_t> lent;  // To the daemon or to a side stream.
  int64_t lent_bytes = 0;
  int64_t bytes = 0;     // Of all tensors.
  std::string not_lent;  // Why the rest are not.
  std::set<int> side_stream_gpus;
  SlotSize slot_size;

  std::vector<size_t> staged;         // The host's tensors that are copied.
  std::vector<int64_t> slot_offsets;  // For each tensor of the manifest that is among those.
  Chunks chunks;
  std::map<size_t, GpuCopy> gpu_copies;

 private:
  void AddGpuCopy(const TrackedModel& model, size_t tensor, Route::Kind kind, Place& place);

  std::vector<StridedView> views_;   // As slot_offsets. The model's own take two cache misses each.
  std::vector<uint64_t> exponents_;  // The same, for CopyFinite.
};

}  // namespace ema

#endif  // EMA_CLIENT_CPP_CAPTURE_CAPTURE_PLAN_H_
