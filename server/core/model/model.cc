#include "server/core/model/model.h"

#include <utility>

#include "common/base/status.h"

namespace ema {

Model::Model(const Placement& placement, const Registration& registration, Version first,
             TrainerOrder& order, std::function<void()> on_change)
    : shadow_(Shadow::Create(placement, std::move(first))),
      run_(registration, *shadow_, order, [this, on_change = std::move(on_change)] {
        DropMirrorIfOver();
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

Model::MirrorInUse::MirrorInUse(Model& model) : model_(model) {
  const MutexLock lock(model_.mutex_);
  mirror_.swap(model_.mirror_);
}

Model::MirrorInUse::~MirrorInUse() {
  const MutexLock lock(model_.mutex_);
  if (mirror_ && model_.run_.is_training()) model_.mirror_.swap(mirror_);
  model_.mirror_bytes_ = model_.mirror_ ? std::ssize(model_.mirror_->flat()) : 0;
}

void Model::DropMirrorIfOver() {
  const MutexLock lock(mutex_);
  if (run_.is_training()) return;
  mirror_.reset();
  mirror_bytes_ = 0;
}

ModelStats Model::Stats() const {
  ModelStats stats = run_.Stats();
  const MutexLock lock(mutex_);
  stats.bytes_held += mirror_bytes_;
  return stats;
}

}  // namespace ema
