// One registered model: its shadow, its run and its readers' pins.

#ifndef EMA_SERVER_CORE_MODEL_MODEL_H_
#define EMA_SERVER_CORE_MODEL_MODEL_H_

#include <functional>
#include <memory>
#include <span>

#include "absl/functional/function_ref.h"
#include "server/core/intake/borrow.h"
#include "server/core/intake/delta_base.h"
#include "server/core/pins/pins.h"
#include "server/core/run/run.h"

namespace ema {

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

  // Applies the weights that an update from Run::BeginPush still lacks, and publishes it if they
  // are finite and `borrow` commits. If the new version is whole before it is published,
  // `before_return` is called then, while the trainer still has the weights of its step.
  absl::StatusOr<PushResult> FinishPush(
      const PushSpec& push, Update& update, std::span<const WeightsPart> parts, Borrow borrow = {},
      absl::FunctionRef<void()> before_return = [] {});

  ModelStats Stats() const;

 private:
  // A run that is over needs no delta base.
  void DropDeltaBaseIfOver();

  const std::unique_ptr<Shadow> shadow_;
  Run run_;
  Pins pins_{*shadow_, run_};
  mutable Mutex mutex_;  // Taken before the run's.
  std::unique_ptr<DeltaBase> delta_base_ ABSL_GUARDED_BY(mutex_);
  int64_t delta_base_bytes_ ABSL_GUARDED_BY(mutex_) = 0;  // Also while it is in use.
};

}  // namespace ema

#endif  // EMA_SERVER_CORE_MODEL_MODEL_H_
