// One registered model: its shadow, its run and its readers' pins.

#ifndef EMA_SERVER_CORE_MODEL_MODEL_H_
#define EMA_SERVER_CORE_MODEL_MODEL_H_

#include <atomic>
#include <functional>
#include <limits>
#include <memory>
#include <span>

#include "server/core/intake/borrow.h"
#include "server/core/intake/delta_base.h"
#include "server/core/pins/pins.h"
#include "server/core/run/run.h"

namespace ema {

// What a push that is under way needs of its call. Each may be empty.
struct PushCall {
  // Called before the step is committed, while the trainer still has its weights: when the new
  // version is whole, or has only to slide.
  std::function<void()> announce;
  std::function<bool()> is_cancelled;
  std::function<uint64_t()> count_disk_operations;
  // Called if the new version is whole, and waits for the verdict on its loan.
  std::function<void()> before_verdict;
};

// Thread-safe.
class Model {
 public:
  // Has the weights that the last delta left, if any, and gives back whatever it then has.
  class DeltaBaseInUse {
   public:
    explicit DeltaBaseInUse(Model& model);
    ~DeltaBaseInUse();

    std::unique_ptr<DeltaBase>& get() { return delta_base_; }

   private:
    Model& model_;
    std::unique_ptr<DeltaBase> delta_base_;
  };

  // `first` is on the placement's device. The last two are as for Run.
  Model(const Placement& placement, const Registration& registration, Version first,
        TrainerOrder& order, std::function<void()> on_change);

  Shadow& shadow() { return *shadow_; }
  Run& run() { return run_; }
  const Run& run() const { return run_; }
  Pins& pins() { return pins_; }
  bool is_shelved() const { return shadow_->is_shelved(); }

  // Applies the weights that an update from Run::BeginPush still lacks, and publishes it if they
  // are finite and `borrow` commits.
  absl::StatusOr<PushResult> FinishPush(const PushSpec& push, Update& update,
                                        std::span<const WeightsPart> parts, Borrow borrow = {},
                                        const PushCall& call = {});

  ModelStats Stats() const;

 private:
  // The trainer's turn, in which `update` has been placed. That may wait for a checkpoint.
  absl::StatusOr<ShadowGate::Turn> AwaitTurn(Update& update, const Borrow& borrow,
                                             const PushCall& call);
  // A run that is over needs no delta base.
  void DropDeltaBaseIfOver();

  const std::unique_ptr<Shadow> shadow_;
  // As they were registered, for the stats of one that is shelved.
  const int64_t tensors_;
  const std::string device_;
  Run run_;
  Pins pins_{*shadow_, run_};
  // The count of operations at which an update last gave up waiting for the disk.
  std::atomic<uint64_t> disk_stuck_at_ = std::numeric_limits<uint64_t>::max();
  mutable Mutex mutex_;  // Taken before the run's.
  std::unique_ptr<DeltaBase> delta_base_ ABSL_GUARDED_BY(mutex_);
  int64_t delta_base_bytes_ ABSL_GUARDED_BY(mutex_) = 0;  // Also while it is in use.
};

}  // namespace ema

#endif  // EMA_SERVER_CORE_MODEL_MODEL_H_
