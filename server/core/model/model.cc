#include "server/core/model/model.h"

#include <utility>

#include "common/base/status.h"

namespace ema {

Model::Model(const Placement& placement, const Registration& registration, Version first,
             TrainerOrder& order, std::function<void()> on_change)
    : shadow_(Shadow::Create(placement, std::move(first))),
      run_(registration, *shadow_, order, [this, on_change = std::move(on_change)] {
        DropDeltaBaseIfOver();
        on_change();
      }) {}

absl::StatusOr<PushResult> Model::FinishPush(const PushSpec& push, Update& update,
                                             std::span<const WeightsPart> parts, Borrow borrow,
                                             absl::FunctionRef<void()> before_return) {
  const auto apply = [&] { return update.Apply(parts, [&] { borrow.NoteProgress(); }); };
  if (update.can_be_dropped()) {
    if (!borrow.arrived_revoked()) {
      EMA_RETURN_IF_ERROR(apply());
      if (!update.non_finite()) before_return();
    }
    borrow.Return(/*await_verdict=*/!update.non_finite());
    return run_.Commit(push, update, [&] { return borrow.Commit(); });
  }
  const auto begin = [&] { return borrow.BeginForGood(); };
  EMA_ASSIGN_OR_RETURN(PushResult result, run_.CommitFirst(push, update, begin, apply));
  // The verdict on a loan comes after the update, and can only be recorded.
  borrow.Return(/*await_verdict=*/!update.non_finite());
  result.disturbed =
      !borrow.Commit() && borrow.IsRevoked() && result.outcome == PushOutcome::kApplied;
  if (result.disturbed) run_.NoteDisturbed();
  return result;
}

Model::DeltaBaseInUse::DeltaBaseInUse(Model& model) : model_(model) {
  const MutexLock lock(model_.mutex_);
  delta_base_.swap(model_.delta_base_);
}

Model::DeltaBaseInUse::~DeltaBaseInUse() {
  const MutexLock lock(model_.mutex_);
  if (delta_base_ && model_.run_.is_training()) model_.delta_base_.swap(delta_base_);
  model_.delta_base_bytes_ = model_.delta_base_ ? std::ssize(model_.delta_base_->flat()) : 0;
}

void Model::DropDeltaBaseIfOver() {
  const MutexLock lock(mutex_);
  if (run_.is_training()) return;
  delta_base_.reset();
  delta_base_bytes_ = 0;
}

ModelStats Model::Stats() const {
  ModelStats stats = run_.Stats();
  const MutexLock lock(mutex_);
  stats.bytes_held += delta_base_bytes_;
  return stats;
}

}  // namespace ema
