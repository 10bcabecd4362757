#include "server/core/model/model.h"

#include <chrono>
#include <thread>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "common/base/status.h"

namespace ema {
namespace {

constexpr std::chrono::milliseconds kCheckpointPoll(10);
// A disk that has not moved for this long may be hung, and is not waited for if the machine has the
// memory to go on without it.
constexpr double kStuckDiskSeconds = 5;

}  // namespace

Model::Model(const Placement& placement, const Registration& registration, Version first,
             TrainerOrder& order, std::function<void()> on_change)
    : shadow_(Shadow::Create(placement, std::move(first))),
      tensors_(std::ssize(registration.manifest)),
      device_(registration.device),
      run_(registration, *shadow_, order, [this, on_change = std::move(on_change)] {
        DropDeltaBaseIfOver();
        on_change();
      }) {}

absl::StatusOr<ShadowGate::Turn> Model::AwaitTurn(Update& update, const Borrow& borrow,
                                                  const PushCall& call) {
  const absl::Cleanup ends = [&] { run_.NoteWait(0, /*goes_on=*/false); };
  const auto count = [&] { return call.count_disk_operations ? call.count_disk_operations() : 0; };
  uint64_t operations = count();
  for (Stopwatch unmoved;;) {
    const Stopwatch round;
    if (unmoved.Seconds() > kStuckDiskSeconds) disk_stuck_at_ = operations;
    const bool is_stuck = disk_stuck_at_ == operations;
    {
      ShadowGate::Turn turn = shadow_->TrainersTurn();
      if (!update.slides()) return turn;
      EMA_ASSIGN_OR_RETURN(const bool placed, update.Place(/*overdraw=*/is_stuck));
      if (placed) return turn;
    }
    if (call.is_cancelled && call.is_cancelled()) {
      return absl::CancelledError("the push was cancelled while it waited for a checkpoint");
    }
    if (!is_stuck) borrow.NoteProgress();
    std::this_thread::sleep_for(kCheckpointPoll);
    run_.NoteWait(round.Seconds(), /*goes_on=*/true);
    if (const uint64_t now = count(); std::exchange(operations, now) != now) unmoved = Stopwatch();
  }
}

absl::StatusOr<PushResult> Model::FinishPush(const PushSpec& push, Update& update,
                                             std::span<const WeightsPart> parts, Borrow borrow,
                                             const PushCall& call) {
  const std::function<void()> progress = [&] { borrow.NoteProgress(); };
  const auto apply = [&] { return update.Apply(parts, progress); };
  if (!borrow.arrived_revoked()) {
    if (update.can_be_dropped()) EMA_RETURN_IF_ERROR(apply());
    if (update.slides()) EMA_RETURN_IF_ERROR(update.Check(parts, progress));
  }
  const bool is_void = borrow.arrived_revoked() || update.non_finite();
  if (update.can_be_dropped() || is_void) {
    if (!is_void && call.announce) call.announce();
    borrow.Return(/*await_verdict=*/!update.non_finite(), is_void ? nullptr : call.before_verdict);
    return run_.Commit(push, update, [&] { return borrow.Commit(); });
  }
  const auto begin = [&]() -> absl::StatusOr<bool> {
    if (update.slides()) {
      EMA_RETURN_IF_ERROR(update.Prepare(parts, progress));
      if (update.non_finite()) return false;
      if (call.announce) call.announce();
    }
    return borrow.BeginForGood();
  };
  EMA_ASSIGN_OR_RETURN(ShadowGate::Turn turn, AwaitTurn(update, borrow, call));
  EMA_ASSIGN_OR_RETURN(PushResult result,
                       run_.CommitFirst(std::move(turn), push, update, begin, apply));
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
  if (is_shelved()) {
    stats.shelved = true;
    stats.tensors = tensors_;
    stats.device = device_;
  }
  const MutexLock lock(mutex_);
  stats.bytes_held += delta_base_bytes_;
  return stats;
}

}  // namespace ema
