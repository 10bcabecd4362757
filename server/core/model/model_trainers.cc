// The methods of Model by which trainers come to a run and leave it.

#include <algorithm>
#include <utility>

#include "common/base/random_id.h"
#include "common/base/status.h"
#include "server/core/intake/imported.h"
#include "server/core/model/model.h"

namespace ema {
namespace {

// Twice a client's default timeout.
constexpr double kAwaitTrainerSeconds = 60;

absl::Status TakenOver() {
  return absl::PermissionDeniedError("another trainer has taken it over");
}

absl::Status CheckSameTensors(const Manifest& given, const Manifest& registered) {
  for (size_t i = 0; i < std::max(given.size(), registered.size()); ++i) {
    if (i == given.size()) return MismatchError(TensorText(registered[i].name), " is missing");
    const std::string tensor = TensorText(given[i].name);
    if (i == registered.size()) return MismatchError(tensor, " was not registered");
    if (given[i].name != registered[i].name) {
      return MismatchError(tensor, " stands where ", Quoted(registered[i].name), " was registered");
    }
    if (given[i].aliases != registered[i].aliases) {
      return MismatchError(tensor, " is not tied as it was at registration");
    }
    if ((given[i].rule == Rule::kIgnore) != (registered[i].rule == Rule::kIgnore)) {
      return MismatchError(tensor, " has the rule ", RuleName(given[i].rule), ", registered as ",
                           RuleName(registered[i].rule));
    }
    EMA_RETURN_IF_ERROR(CheckSameType(given[i], registered[i]));
  }
  return absl::OkStatus();
}

absl::Status CheckSameTracks(const std::vector<TrackSpec>& given,
                             const std::vector<TrackSpec>& registered) {
  if (std::equal(given.begin(), given.end(), registered.begin(), registered.end(),
                 [](const TrackSpec& a, const TrackSpec& b) { return a.name == b.name; })) {
    return absl::OkStatus();
  }
  return MismatchError("the tracks are ", TrackNamesText(registered), ", not ",
                       TrackNamesText(given));
}

}  // namespace

// A trainer that this daemon has let in came after all the others, also after one whose number the
// daemon could not know.
bool Model::IsTakenFrom(const RunIdentity& run) const {
  return since_ > run.since || (granted_here_ && tracker_id_ != run.tracker_id);
}

Registered Model::Welcome(bool resumed) {
  const MutexLock lock(mutex_);
  Registered result{stats_.run_id, tracker_id_, resumed, last_step_, last_samples_};
  result.device = stats_.device;
  result.since = since_;
  result.lineage = lineage_.Text();
  if (placement_.gpu != nullptr) result.gpu_uuid = placement_.gpu->uuid();
  for (const TensorSpec& tensor : version_->layout->manifest) result.rules.push_back(tensor.rule);
  if (imported_) return result;  // The shadow's precision is not settled yet.
  for (size_t i = 0; i < tracks_.size(); ++i) {
    const Schedule& schedule = tracks_[i].schedule;
    if (const std::optional<double> decay = NamedDecay(schedule)) {
      CheckPrecision(i, static_cast<double>(schedule.every) * std::log(*decay), result.warnings);
    }
  }
  return result;
}

absl::Status Model::CheckResumable(const Registration& registration) const {
  if (registration.shadow != stats_.shadow_dtype) {
    return MismatchError("the shadow is ", DtypeName(stats_.shadow_dtype), ", not ",
                         DtypeName(registration.shadow));
  }
  EMA_RETURN_IF_ERROR(CheckSameTracks(registration.tracks, tracks_));
  return CheckSameTensors(registration.manifest, version_->layout->manifest);
}

absl::StatusOr<Registered> Model::Resume(const Registration& registration) {
  const std::string device = Devices::CanonicalName(registration.device);
  std::vector<std::string> warnings;
  {
    const ShadowGate::Turn after_last_update(gate_, ShadowGate::Caller::kTrainer);
    const MutexLock lock(mutex_);
    EMA_RETURN_IF_ERROR(retired_);
    if (const absl::Status status = CheckResumable(registration); !status.ok()) {
      return MismatchError(status.message(), "; pass if_exists=\"replace\" to start again");
    }
    for (size_t i = 0; i < tracks_.size(); ++i) {
      const std::string before = ScheduleText(tracks_[i].schedule);
      const std::string after = ScheduleText(registration.tracks[i].schedule);
      if (before == after) continue;
      warnings.push_back(absl::StrCat("track ", Quoted(tracks_[i].name), " followed ", before,
                                      " and goes on with ", after));
    }
    if (!device.empty() && device != stats_.device) {
      warnings.push_back(absl::StrCat("its shadow stays on ", stats_.device,
                                      ", and does not move to ", device,
                                      "; to move it, load its state_dict into a new tracker"));
    }
    tracks_ = registration.tracks;
    warned_of_precision_.assign(tracks_.size(), false);
    tracker_id_ = RandomId();
    since_ = order_.Next();
    granted_here_ = true;
    awaits_first_update_ = true;
    connection_id_ = registration.connection_id;
    transient_ = registration.transient;
    last_step_is_trainers_ = false;
    stats_.trainer_wait_seconds = stats_.trainer_stall_seconds = 0;
    SetState(RunState::kRunning);
  }
  Registered result = Welcome(true);
  result.warnings.insert(result.warnings.end(), warnings.begin(), warnings.end());
  on_change_();
  return result;
}

absl::StatusOr<Registered> Model::Rejoin(const Registration& registration) {
  const RunIdentity& run = *registration.recovery;
  {
    const ShadowGate::Turn after_last_update(gate_, ShadowGate::Caller::kTrainer);
    const MutexLock lock(mutex_);
    EMA_RETURN_IF_ERROR(retired_);
    if (IsTakenFrom(run)) return TakenOver();
    if (stats_.run_id != run.run_id || imported_) {
      return absl::NotFoundError("the daemon has only an earlier run of it");
    }
    EMA_RETURN_IF_ERROR(CheckResumable(registration));
    // A checkpoint may be from before this trainer resumed the run.
    tracks_ = registration.tracks;
    tracker_id_ = run.tracker_id;
    since_ = run.since;
    connection_id_ = registration.connection_id;
    transient_ = registration.transient;
    SetState(RunState::kRunning);
  }
  on_change_();
  return Welcome(true);
}

absl::Status Model::CheckNotTakenFrom(const RunIdentity& run) const {
  const MutexLock lock(mutex_);
  return IsTakenFrom(run) ? TakenOver() : absl::OkStatus();
}

absl::Status Model::CheckTrainer(uint64_t tracker_id) const {
  EMA_RETURN_IF_ERROR(retired_);
  if (tracker_id != tracker_id_) return TakenOver();
  if (stats_.state == RunState::kRunning) return absl::OkStatus();
  return absl::PermissionDeniedError(absl::StrCat("its run has ", RunStateName(stats_.state),
                                                  "; register with if_exists=\"resume\" to go on"));
}

bool Model::IsRunByOther(uint64_t tracker_id) const {
  const MutexLock lock(mutex_);
  return stats_.state == RunState::kRunning && tracker_id != tracker_id_ && !handed_over_;
}

void Model::AwaitTrainer() {
  const MutexLock lock(mutex_);
  SetState(RunState::kCrashed);
  awaited_.emplace();
}

RunState Model::StateForReaders() const {
  return awaited_ && awaited_->Seconds() < kAwaitTrainerSeconds ? RunState::kRunning : stats_.state;
}

absl::StatusOr<std::shared_ptr<Model>> Model::Successor(const Placement& placement,
                                                        const Registration& trainer) const {
  Registration own = trainer;
  std::shared_ptr<const Version> version;
  {
    const MutexLock lock(mutex_);
    version = version_;
    own.tracks = tracks_;
    own.saved = {last_step_, last_samples_};
  }
  if (const absl::Status same = CheckSameTracks(trainer.tracks, own.tracks); !same.ok()) {
    return MismatchError(same.message(), "; an import holds one track, which --track names");
  }
  absl::StatusOr<Version> fitted = FitToTrainer(placement, *version, trainer);
  EMA_RETURN_IF_ERROR(WithContext(fitted.status(), "cannot go on from the file that was imported"));
  return std::make_shared<Model>(placement, own, *std::move(fitted), order_, on_change_);
}

absl::Status Model::CheckReplaceableBy(const Registration& import) const {
  constexpr const char* kAfresh = "; emactl delete starts afresh";
  if (IsRunByOther(0)) {
    return absl::AlreadyExistsError("a trainer is running it; stop that, or choose another name");
  }
  const MutexLock lock(mutex_);
  if (import.if_exists != IfExists::kReplace) {
    return absl::AlreadyExistsError(absl::StrCat("it holds an average already, at step ",
                                                 stats_.step, "; pass --replace to give that up"));
  }
  if (const absl::Status fits = CheckFileFits(import.manifest, version_->layout->manifest);
      !fits.ok()) {
    return MismatchError("the file is for another model: ", fits.message(), kAfresh);
  }
  if (CheckSameTracks(import.tracks, tracks_).ok()) return absl::OkStatus();
  return MismatchError("it has the tracks ", TrackNamesText(tracks_), ", and would be left with ",
                       TrackNamesText(import.tracks), " alone", kAfresh);
}

absl::Status Model::Finish(uint64_t tracker_id, bool failed, double wait_seconds,
                           double stall_seconds) {
  {
    const MutexLock lock(mutex_);
    EMA_RETURN_IF_ERROR(CheckTrainer(tracker_id));
    stats_.trainer_wait_seconds = std::max(stats_.trainer_wait_seconds, wait_seconds);
    stats_.trainer_stall_seconds = std::max(stats_.trainer_stall_seconds, stall_seconds);
    SetState(failed ? RunState::kCrashed : RunState::kFinished);
  }
  on_change_();
  return absl::OkStatus();
}

bool Model::Disconnect(uint64_t connection_id) {
  {
    const MutexLock lock(mutex_);
    if (connection_id != connection_id_ || stats_.state != RunState::kRunning) return false;
    SetState(RunState::kCrashed);
  }
  on_change_();
  return true;
}

void Model::SetState(RunState state) {
  stats_.state = state;
  awaited_.reset();
  // A run that is over needs no mirror and no spare buffers.
  if (state != RunState::kRunning) {
    mirror_.reset();
    mirror_bytes_ = 0;
  }
  version_->pool->SetReserve(
      state == RunState::kRunning ? BuffersToReserve(placement_, tracks_.size()) : 0);
}

}  // namespace ema
