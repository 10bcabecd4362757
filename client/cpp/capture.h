// Where the daemon finds each tensor of a push: in a staging slot, or lent where it lives.

#ifndef EMA_CLIENT_CPP_CAPTURE_H_
#define EMA_CLIENT_CPP_CAPTURE_H_

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "client/cpp/lent_block.h"
#include "client/cpp/tracked_model.h"
#include "common/chunks.h"
#include "common/commit_word.h"
#include "common/thread_pool.h"

namespace ema {

// Shared memory for one push: its commit word, then the tensors that are copied, row-major.
struct Slot {
  static absl::StatusOr<std::shared_ptr<Slot>> Create(int64_t bytes);

  CommitWord Word(uint64_t push) const { return {mapping.data(), static_cast<uint32_t>(push)}; }

  std::shared_ptr<const SharedRegion> region;
  Mapping mapping;
};

// It serves for as long as the model's generation and the set of lent tensors stay the same, and
// does not change, so the sending thread can read it.
struct CapturePlan {
  struct Place {
    uint64_t region_id;  // 0 for the slot.
    int64_t offset;
    int64_t bytes;
    std::vector<int64_t> strides;
  };

  // `block_of` gives the block that a tensor is lent from, or null.
  CapturePlan(const TrackedModel& model, absl::FunctionRef<const LentBlock*(size_t)> block_of);

  // Copies the tensors that are not lent. The model is of this plan's generation.
  void Stage(const TrackedModel& model, const Slot& slot, ThreadPool& pool) const;

  // Those of `tensors`, which were all staged, whose bytes are no longer the slot's.
  std::vector<size_t> Changed(const TrackedModel& model, const std::vector<size_t>& tensors,
                              const Slot& slot, ThreadPool& pool) const;

  std::vector<Place> places;  // For each tensor that is pushed, in order.
  std::vector<std::shared_ptr<const SharedRegion>> lent_regions;
  std::vector<std::pair<size_t, Rule>> rule_changes;
  std::vector<size_t> lent;
  std::vector<size_t> staged;
  std::vector<int64_t> slot_offsets;  // For each tensor of the manifest that is staged.
  int64_t slot_bytes = kTensorAlignment;
  int64_t lent_bytes = 0;
  Chunks chunks;
};

}  // namespace ema

#endif  // EMA_CLIENT_CPP_CAPTURE_H_
