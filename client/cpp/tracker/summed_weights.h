// The weights of a trainer that pushes what it has added to them, instead of the weights
// themselves.

#ifndef EMA_CLIENT_CPP_TRACKER_SUMMED_WEIGHTS_H_
#define EMA_CLIENT_CPP_TRACKER_SUMMED_WEIGHTS_H_

#include <map>
#include <memory>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "client/cpp/capture/capture_plan.h"
#include "client/cpp/capture/gpu_copier.h"
#include "client/cpp/session/initial_state.h"
#include "client/cpp/session/job_queue.h"
#include "common/tensor/addition.h"

namespace ema {

// The sum lives in a slot of its own, so it goes to the daemon as any push does. The model is still
// what counts: a tensor that is seen to differ from the sum is taken from there. For one thread.
class SummedWeights {
 public:
  // `model` and `copier` outlive it.
  SummedWeights(const TrackedModel& model, GpuCopier& copier, Notify notify);

  // The sum starts again after each of these, which say what is known of the last weights: nothing,
  // those of a registration, or those of a push.
  void Restart();
  void Restart(const InitialState& weights);
  void Restart(const PushJob& push);
  // Takes what it needs of that push's slot, which may then be written over.
  void LetGoOfLastPush() { HashLastPush(nullptr); }

  // Call it after the model's Refresh, while no push is pending. If a delta is refused, nothing has
  // changed.
  absl::Status Add(const std::vector<TensorDelta>& deltas);

  // Both after Add.
  const std::shared_ptr<const CapturePlan>& plan() const { return plan_; }
  const std::shared_ptr<const Slot>& slot() const { return slot_; }

 private:
  using Additions = std::map<size_t, Addition>;  // By tensor.

  absl::StatusOr<Additions> Resolve(const std::vector<TensorDelta>& deltas);
  // Of the tensors that `only` has, or with null, of all.
  void HashLastPush(const Additions* only);
  absl::Status Arrange();
  absl::Status Begin(const Additions& additions);
  absl::Status Continue(const Additions& additions);
  void Apply(size_t tensor, const Addition& addition);
  absl::Status TakeFromModel(size_t tensor);
  bool EqualsModel(size_t tensor, const Addition& where) const;
  std::byte* DataOf(size_t tensor) const {
    return slot_->mapping.data() + plan_->slot_offsets[tensor];
  }

  const TrackedModel& model_;
  GpuCopier& copier_;
  const Notify notify_;
  std::unordered_map<std::string, size_t> tensors_;  // By name and alias.

  std::shared_ptr<const CapturePlan> plan_;
  std::shared_ptr<const Slot> slot_;
  uint64_t generation_ = 0;
  bool begun_ = false;
  std::vector<Stamp> stamps_;  // Of the plan's tensors, at the last Add.
  bool warned_ = false;

  // Before the sum has begun: each tensor's hash at the registration, or else the last push.
  std::map<size_t, uint64_t> hashes_;
  std::weak_ptr<const CapturePlan> last_plan_;
  std::weak_ptr<const Slot> last_slot_;

  // A step with NaN in it is pushed, so that it is counted, and then taken out of the sum again.
  bool keeps_undo_ = false;
  std::vector<std::pair<int64_t, std::vector<std::byte>>> undo_;  // By offset in the slot.
};

}  // namespace ema

#endif  // EMA_CLIENT_CPP_TRACKER_SUMMED_WEIGHTS_H_
