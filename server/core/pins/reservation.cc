#include "server/core/pins/reservation.h"

#include <utility>

#include "common/base/status.h"
#include "server/core/model/model.h"

namespace ema {

absl::StatusOr<std::shared_ptr<const SavedRun>> Reservation::pinned() const {
  const MutexLock lock(mutex_);
  return pinned_;
}

void Reservation::MakeWay() {
  const MutexLock lock(mutex_);
  room_.clear();
}

void Reservation::Pin(absl::StatusOr<std::shared_ptr<const SavedRun>> run) {
  const MutexLock lock(mutex_);
  pinned_ = std::move(run);
}

absl::StatusOr<HeldSnapshot> Reservation::Snapshot(const std::string& track,
                                                   SnapshotFilter filter) const {
  EMA_ASSIGN_OR_RETURN(const std::shared_ptr<const SavedRun> run, pinned());
  if (!run) return StepError("step ", step_, " is reserved, and has not come yet");
  const std::vector<TrackSpec>& tracks = run->registration.tracks;
  EMA_ASSIGN_OR_RETURN(const size_t index, FindTrack(tracks, track));
  // No update will need a buffer in the place of a synthesised one.
  filter.past_budget |= run->synthesized && !filter.dtype;
  EMA_ASSIGN_OR_RETURN(PendingSnapshot pending,
                       PendingSnapshot::Prepare({&host_}, run->version, index, filter));
  EMA_ASSIGN_OR_RETURN(HeldSnapshot snapshot, std::move(pending).Finish());
  snapshot.run_id = run->mark.identity.run_id;
  snapshot.lineage = run->registration.saved->lineage.Text();
  snapshot.state = run->mark.state;
  snapshot.track = tracks[index].name;
  snapshot.progress = run->version.tracks[index].progress;
  return snapshot;
}

absl::StatusOr<std::shared_ptr<Reservation>> Model::Reserve(std::optional<int64_t> step) {
  // As for any reader, the memory is found now, so that a lack of it never reaches the trainer.
  std::vector<Claim> room;
  const std::shared_ptr<const Version> now = version();
  MemoryBudget& budget = placement_.host->budget();
  for (const TrackVersion& track : now->tracks) {
    if (placement_.in_place()) {
      EMA_ASSIGN_OR_RETURN(room.emplace_back(), budget.Reserve(track.buffer->size()));
    } else {
      EMA_ASSIGN_OR_RETURN(room.emplace_back(), now->pool->Hold(track.buffer, &budget));
    }
  }
  std::shared_ptr<Reservation> reservation;
  {
    const MutexLock lock(mutex_);
    EMA_RETURN_IF_ERROR(retired_);
    std::erase_if(pinned_, [](const auto& run) { return run.expired(); });
    if (step && *step < last_step_) {
      for (const std::weak_ptr<const SavedRun>& weak : pinned_) {
        const std::shared_ptr<const SavedRun> run = weak.lock();
        if (!run || run->mark.last_step != *step) continue;
        reservation = std::make_shared<Reservation>(*placement_.host, *step, std::vector<Claim>());
        reservation->Pin(run);
        return reservation;
      }
      return StepError("step ", *step, " is gone, since it is at step ", last_step_);
    }
    std::erase_if(reservations_, [](const auto& one) { return one.expired(); });
    reservation =
        std::make_shared<Reservation>(*placement_.host, step.value_or(0), std::move(room));
    reservations_.push_back(reservation);
  }
  PinReserved();
  return reservation;
}

bool Model::PinReserved() {
  std::vector<std::shared_ptr<Reservation>> due;
  {
    const MutexLock lock(mutex_);
    for (std::weak_ptr<Reservation>& weak : std::exchange(reservations_, {})) {
      std::shared_ptr<Reservation> one = weak.lock();
      if (one && one->step() > last_step_) reservations_.push_back(std::move(weak));
      if (one && one->step() <= last_step_) due.push_back(std::move(one));
    }
  }
  if (due.empty()) return false;
  for (const std::shared_ptr<Reservation>& one : due) one->MakeWay();
  absl::StatusOr<SavedRun> captured = Capture(/*at_rest=*/false);
  if (!captured.ok()) {
    for (const std::shared_ptr<Reservation>& one : due) one->Pin(captured.status());
    return true;
  }
  const auto run = std::make_shared<const SavedRun>(*std::move(captured));
  {
    const MutexLock lock(mutex_);
    pinned_.push_back(run);
  }
  for (const std::shared_ptr<Reservation>& one : due) one->Pin(run);
  return true;
}

}  // namespace ema
