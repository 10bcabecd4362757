#include "server/core/model/model.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <utility>

#include "absl/strings/str_format.h"
#include "common/base/random_id.h"
#include "common/base/status.h"

namespace ema {
namespace {

// An fp32 shadow drifts by about 2e-4 of its value at a rate of 1e-4, and by 2e-3 at 1e-5.
constexpr double kSmallestFloat32Rate = 5e-5;
// A first push that covers more due steps than this is taken for a job that resumed without its
// average, and not for one that pushes seldom.
constexpr int64_t kLongestFirstGap = 1000;

void SetDecay(TrackStats& stats, double log_decay_per_step) {
  stats.decay = std::exp(log_decay_per_step);
  stats.half_life = std::numbers::ln2 / std::abs(log_decay_per_step);
}

}  // namespace

Model::Model(const Placement& placement, const Registration& registration, Version first,
             TrainerOrder& order, std::function<void()> on_change)
    : placement_(placement),
      order_(order),
      on_change_(std::move(on_change)),
      imported_(registration.imported()),
      version_(std::make_shared<const Version>(std::move(first))),
      tracks_(registration.tracks),
      warned_of_precision_(tracks_.size()),
      stats_{.name = registration.name,
             .run_id = absl::StrFormat("%016x", RandomId()),
             .tensors = std::ssize(registration.manifest),
             .transport = "stream",
             .capture = "copy",
             .device = placement.shadow().name(),
             .shadow_dtype = registration.shadow},
      tracker_id_(RandomId()),
      since_(registration.recovery ? registration.recovery->since : order.Next()),
      granted_here_(!registration.recovery),
      awaits_first_update_(!registration.recovery),
      connection_id_(registration.connection_id),
      transient_(registration.transient) {
  if (imported_) SetState(RunState::kFinished);
  if (!registration.run_id.empty()) stats_.run_id = registration.run_id;
  if (const std::optional<RunIdentity>& run = registration.recovery) {
    stats_.run_id = run->run_id;
    tracker_id_ = run->tracker_id;
  }
  if (registration.saved) {
    last_step_ = registration.saved->step;
    last_samples_ = registration.saved->samples;
    lineage_ = registration.saved->lineage;
  }
  if (!registration.recovery || lineage_.empty()) {
    lineage_ = lineage_.Branch(last_step_, stats_.run_id);
  }
  for (size_t i = 0; i < tracks_.size(); ++i) {
    const TrackProgress& progress = version_->tracks[i].progress;
    TrackStats& stats = stats_.tracks.emplace_back(tracks_[i].name);
    stats_.step = std::max(stats_.step, progress.step);
    // Until there is an update, the stats show the decay of the step that comes next.
    if (progress.step == std::numeric_limits<int64_t>::max()) continue;
    const double next =
        Advance(tracks_[i].schedule, progress, progress.step + 1, progress.samples).log_decay;
    if (next < 0) SetDecay(stats, next);
  }
}

RunIdentity Model::identity() const {
  const MutexLock lock(mutex_);
  return {stats_.run_id, tracker_id_, since_};
}

std::shared_ptr<const Version> Model::version() const {
  const MutexLock lock(mutex_);
  return version_;
}

absl::StatusOr<std::variant<Update, PushOutcome>> Model::BeginPush(const PushSpec& push) {
  std::shared_ptr<const Version> base;
  std::vector<TrackSpec> tracks;
  {
    const MutexLock lock(mutex_);
    EMA_RETURN_IF_ERROR(CheckTrainer(push.tracker_id));
    if (push.step == last_step_ && last_step_is_trainers_) {
      ++stats_.repeated;
      return PushOutcome::kRepeated;
    }
    if (push.step <= last_step_) {
      return StepError("step ", push.step, " is not ahead of step ", last_step_);
    }
    if (const int64_t from = std::clamp(push.previous_step, last_step_, push.step);
        push.step - from > push.max_gap.value) {
      return StepError("step ", push.step, " is ", push.step - from, " ahead of step ", from,
                       push.max_gap.Text());
    }
    EMA_RETURN_IF_ERROR(
        ValidatePush(tracks_, push.decays, last_step_, last_samples_, push.samples));
    bool due = false;
    for (size_t i = 0; i < tracks_.size(); ++i) {
      due |= tracks_[i].schedule.IsDue(version_->tracks[i].progress.step, push.step);
    }
    if (!due) {
      Acknowledge(push);
      return PushOutcome::kNotDue;
    }
    base = version_;
    tracks = tracks_;
  }
  EMA_ASSIGN_OR_RETURN(Update update, Update::Begin(placement_, std::move(base), tracks, push));
  return update;
}

absl::StatusOr<PushResult> Model::FinishPush(const Update& update, Delivery delivery,
                                             absl::FunctionRef<bool()> commit) {
  PushResult result{};
  {
    const MutexLock lock(mutex_);
    EMA_ASSIGN_OR_RETURN(const bool repeats, CheckFits(update));
    if (repeats) return PushResult{PushOutcome::kRepeated};
    result = Conclude(update, delivery, commit);
  }
  if (result.outcome == PushOutcome::kApplied) on_change_();
  return result;
}

absl::StatusOr<PushResult> Model::ApplyInPlace(Update& update, std::span<const WeightsPart> parts,
                                               Delivery delivery, absl::FunctionRef<bool()> commit,
                                               const std::function<void()>& progress) {
  PushResult result{};
  {
    const ShadowGate::Turn turn(gate_, ShadowGate::Caller::kTrainer);
    {
      const MutexLock lock(mutex_);
      EMA_ASSIGN_OR_RETURN(const bool repeats, CheckFits(update));
      if (repeats) return PushResult{PushOutcome::kRepeated};
      if (!commit()) return Conclude(update, delivery, [] { return false; });
    }
    EMA_RETURN_IF_ERROR(update.Apply(parts, progress));
    // The tracks hold this step now, whatever has become of its trainer meanwhile.
    const MutexLock lock(mutex_);
    result = Conclude(update, delivery, [] { return true; });
  }
  if (result.outcome == PushOutcome::kApplied) on_change_();
  return result;
}

std::unique_ptr<Mirror> Model::TakeMirror() {
  const MutexLock lock(mutex_);
  return std::move(mirror_);
}

void Model::KeepMirror(std::unique_ptr<Mirror> mirror) {
  const MutexLock lock(mutex_);
  if (mirror && stats_.state == RunState::kRunning) mirror_.swap(mirror);
  mirror_bytes_ = mirror_ ? std::ssize(mirror_->flat()) : 0;
}

void Model::NoteDisturbed() {
  const MutexLock lock(mutex_);
  ++stats_.disturbed;
}

absl::StatusOr<bool> Model::CheckFits(const Update& update) {
  const PushSpec& push = update.push();
  EMA_RETURN_IF_ERROR(CheckTrainer(push.tracker_id));
  if (push.step == last_step_) {
    ++stats_.repeated;
    return true;
  }
  if (update.base() == version_ && push.step > last_step_) return false;
  return absl::AbortedError(absl::StrCat("step ", last_step_, " arrived while step ", push.step,
                                         " was being read; push one step at a time"));
}

PushResult Model::Conclude(const Update& update, Delivery delivery,
                           absl::FunctionRef<bool()> commit) {
  Acknowledge(update.push());
  stats_.transport = delivery.transport;
  stats_.last_push_bytes = delivery.bytes;
  stats_.capture = delivery.lent ? "lend" : "copy";
  if (const std::optional<size_t> tensor = update.non_finite()) {
    ++stats_.rejected;
    return {PushOutcome::kRejected,
            {absl::StrCat("step ", update.push().step, " is left out of the average: ",
                          TensorText(update.layout().manifest[*tensor].name),
                          " holds NaN or infinity, or a value too large for the shadow")}};
  }
  if (!commit()) {
    ++stats_.revoked;
    return {PushOutcome::kRevoked};
  }
  PushResult result{PushOutcome::kApplied};
  Publish(update, result.warnings);
  return result;
}

void Model::Acknowledge(const PushSpec& push) {
  last_step_ = push.step;
  last_samples_ = push.samples;
  last_step_is_trainers_ = true;
  stats_.trainer_wait_seconds = std::max(stats_.trainer_wait_seconds, push.trainer_wait_seconds);
  stats_.trainer_stall_seconds = std::max(stats_.trainer_stall_seconds, push.trainer_stall_seconds);
}

void Model::Publish(const Update& update, std::vector<std::string>& warnings) {
  const int64_t step = update.push().step;
  const auto averaged =
      static_cast<double>(std::max<int64_t>(update.layout().averaged_elements, 1));
  int64_t most_skipped = 0;
  if (awaits_first_update_ && ArchivedSchedule(tracks_) != nullptr) {
    archive_duty_.rewind_to = stats_.step;
  }
  for (const Update::Move& move : update.moves()) {
    const Schedule& schedule = tracks_[move.track].schedule;
    const int64_t before = version_->tracks[move.track].progress.step;
    const int64_t skipped = step / schedule.every - before / schedule.every - 1;
    most_skipped = std::max(most_skipped, skipped);
    if (const std::optional<Archiving>& archive = schedule.archive) {
      archive_duty_.entry |=
          step > schedule.start && step / archive->every > before / archive->every;
    }
    // Up to its start, a track has no history to miss.
    const int64_t missed = (step - std::max(before, schedule.start)) / schedule.every - 1;
    if (missed > kLongestFirstGap && std::exchange(awaits_first_update_, false)) {
      warnings.push_back(absl::StrCat(
          "the first push is step ", step, ", but the average was at step ", before,
          ", so the history in between is missing; to go on with a saved average, call "
          "load_state_dict before the first push"));
    }
    TrackStats& stats = stats_.tracks[move.track];
    ++stats.applied;
    stats.skipped += skipped;
    stats.distance = std::sqrt(move.squared_distance / averaged);
    SetDecay(stats, move.decay.log_decay / static_cast<double>(step - before));
    // A cosine schedule is meant to come to rest.
    if (!std::holds_alternative<Cosine>(schedule.curve)) {
      CheckPrecision(move.track, move.decay.log_decay, warnings);
    }
  }
  awaits_first_update_ = false;
  ++stats_.applied;
  stats_.step = step;
  stats_.skipped += most_skipped;
  stats_.last_update_seconds = update.seconds();
  stats_.total_update_seconds += update.seconds();
  // A reservation or a checkpoint may keep the pool of the old rules, but has no use for spares.
  if (version_->pool != update.next().pool) version_->pool->SetReserve(0);
  // `update` still holds the old version, so no memory is freed under the lock.
  version_ = std::make_shared<const Version>(update.next());
}

void Model::CheckPrecision(size_t track, double log_decay, std::vector<std::string>& warnings) {
  const double rate = -std::expm1(log_decay);
  if (stats_.shadow_dtype != Dtype::kFloat32 || warned_of_precision_[track] || rate <= 0 ||
      rate >= kSmallestFloat32Rate) {
    return;
  }
  warned_of_precision_[track] = true;
  warnings.push_back(absl::StrFormat(
      "track %s takes in only %.2g of the weights in an update, and a float32 shadow rounds much "
      "of that away; pass shadow_dtype=torch.float64",
      Quoted(tracks_[track].name), rate));
}

void Model::Retire(absl::Status reason) {
  const MutexLock lock(mutex_);
  retired_ = std::move(reason);
  version_->pool->SetReserve(0);
}

bool Model::RetireIfSpent(absl::Status reason) {
  const MutexLock lock(mutex_);
  if (!transient_ || stats_.state == RunState::kRunning) return false;
  retired_ = std::move(reason);
  return true;
}

int64_t Model::BytesOn(const GpuDevice& gpu) const {
  const MutexLock lock(mutex_);
  return placement_.gpu == &gpu ? version_->pool->usage().bytes : 0;
}

std::optional<Version> Model::HandOver(const GpuDevice& gpu, int64_t track_bytes, size_t tracks,
                                       absl::Status reason) {
  const ShadowGate::Turn turn(gate_, ShadowGate::Caller::kTrainer);
  const MutexLock lock(mutex_);
  if (placement_.gpu != &gpu || !retired_.ok() || version_->layout->track_bytes != track_bytes ||
      tracks_.size() != tracks) {
    return std::nullopt;
  }
  retired_ = std::move(reason);
  handed_over_ = true;
  return *version_;
}

absl::StatusOr<HeldSnapshot> Model::Snapshot(const std::string& track,
                                             const SnapshotFilter& filter) {
  while (true) {
    Version one;
    size_t index = 0;
    RunStatus status;
    std::string track_name;
    {
      const MutexLock lock(mutex_);
      EMA_ASSIGN_OR_RETURN(index, FindTrack(tracks_, track));
      // Not the other tracks, so that their buffers are recycled while this one is cast.
      one = {version_->layout, version_->pool, version_->constants, {version_->tracks[index]}};
      status = {stats_.run_id, StateForReaders()};
      track_name = tracks_[index].name;
    }
    EMA_ASSIGN_OR_RETURN(PendingSnapshot pending,
                         PendingSnapshot::Prepare(placement_, one, 0, filter));

    std::optional<ShadowGate::Turn> turn;
    if (placement_.in_place()) {
      turn.emplace(gate_, ShadowGate::Caller::kReader);
      const MutexLock lock(mutex_);
      if (handed_over_) return absl::AbortedError("it is being replaced");
      if (version_->layout != one.layout) continue;  // A change of rules has moved the tracks.
      one.tracks[0].progress = version_->tracks[index].progress;
      status.state = StateForReaders();
    }
    EMA_ASSIGN_OR_RETURN(HeldSnapshot snapshot, std::move(pending).Finish());
    snapshot.run_id = std::move(status.run_id);
    snapshot.lineage = lineage_.Text();
    snapshot.state = status.state;
    snapshot.track = std::move(track_name);
    snapshot.progress = one.tracks[0].progress;
    return snapshot;
  }
}

absl::StatusOr<RunStatus> Model::Status(const std::string& track) const {
  const MutexLock lock(mutex_);
  EMA_ASSIGN_OR_RETURN(const size_t index, FindTrack(tracks_, track));
  return RunStatus{stats_.run_id, StateForReaders(), version_->tracks[index].progress.step};
}

ModelStats Model::Stats() const {
  const MutexLock lock(mutex_);
  ModelStats stats = stats_;
  const BufferPool::Usage usage = version_->pool->usage();
  stats.bytes_held = usage.bytes + version_->layout->constant_bytes + mirror_bytes_;
  stats.answered_step = last_step_;
  stats.since = since_;
  stats.awaits_trainer = StateForReaders() != stats.state;
  stats.transient = transient_;
  stats.reader_bytes = usage.reader_bytes;
  for (size_t i = 0; i < tracks_.size(); ++i) {
    stats.tracks[i].schedule = ScheduleText(tracks_[i].schedule);
    stats.tracks[i].step = version_->tracks[i].progress.step;
    stats.tracks[i].bytes = version_->layout->track_bytes;
  }
  return stats;
}

bool Model::Tend() {
  std::shared_ptr<BufferPool> pool;
  {
    const MutexLock lock(mutex_);
    pool = version_->pool;
  }
  return pool->Tend();
}

}  // namespace ema
