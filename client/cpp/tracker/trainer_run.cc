#include "client/cpp/tracker/trainer_run.h"

#include <limits>
#include <utility>

#include "common/base/status.h"

namespace ema {
namespace {

// For one call of the trainer's own, in case it is that call which ends each daemon.
constexpr int kMostReconnections = 20;
// For a health check during an outage, which has had its timeout already.
constexpr double kLastLookSeconds = 0.25;
constexpr int64_t kLargest = std::numeric_limits<int64_t>::max();

}  // namespace

TrainerRun::TrainerRun(std::unique_ptr<Session> session, const TrackerOptions& options,
                       Notify notify)
    : options_(options), notify_(std::move(notify)), session_(std::move(session)) {}

absl::StatusOr<PushHeader> TrainerRun::HeaderFor(const PushOptions& push) const {
  if (needs_step_ && !push.step) {
    return StepError("it was resumed at step ", pushed_.step,
                     ", so the first push must name its step");
  }
  PushHeader header{{push.step.value_or(pushed_.step + (pushed_.step < kLargest ? 1 : 0))}};
  if (header.step < pushed_.step || (header.step == pushed_.step && needs_step_)) {
    return StepError("step ", header.step, " is not ahead of step ", pushed_.step,
                     "; load_state_dict takes the average back to an earlier step, and "
                     "if_exists=\"replace_ended\" starts it again");
  }
  // The daemon would refuse it too, but only after this tracker had moved on to that step.
  const int64_t max_gap = session_->welcome().max_step_gap;
  if (max_gap > 0 && header.step - pushed_.step > max_gap) {
    return StepError("step ", header.step, " is ", header.step - pushed_.step, " ahead of step ",
                     pushed_.step, "; the limit is ", max_gap, " (emad --max-step-gap)");
  }
  if (last_if_skipped_ && last_if_skipped_->step == header.step) return *last_if_skipped_;
  header.previous_step = pushed_.step;
  header.busy = busy_;
  const int64_t samples = push.samples.value_or(0);
  if (push.samples && (samples < 1 || samples > kLargest - pushed_.samples)) {
    return InvalidError("samples must be above 0 and keep the total in 63 bits, not ", samples);
  }
  header.samples = pushed_.samples + samples;
  header.decays = push.decays;
  if (push.decay) {
    if (options_.tracks.size() > 1) {
      return InvalidError("give a decay by track name; the tracks are ",
                          TrackNamesText(options_.tracks));
    }
    header.decays[options_.tracks.front().name] = *push.decay;
  }
  if (header.step == pushed_.step) return header;
  EMA_RETURN_IF_ERROR(
      ValidatePush(options_.tracks, header.decays, pushed_.step, pushed_.samples, header.samples));
  return header;
}

absl::Status TrainerRun::Collect() {
  JobQueue::Report report = queue_.TakeReport();
  told_failure_ = report.lasting_failure;
  absl::Status status = Judge(report.new_failure);
  for (const Notice& notice : report.notices) notify_(notice.kind, notice.text);
  if (options_.on_error == OnError::kRaise) status.Update(told_failure_);
  return status;
}

absl::Status TrainerRun::Judge(const absl::Status& failure) const {
  if (failure.ok() || options_.on_error == OnError::kRaise) return failure;
  notify_(Notice::Kind::kWarning,
          absl::StrCat(failure.message(), "; training goes on, and the average does not move"));
  return absl::OkStatus();
}

absl::Status TrainerRun::AwaitDaemonThatIsBack() const {
  if (queue_.state() != ConnectionState::kOutage ||
      !session_->CheckHealth({kLastLookSeconds}).ok()) {
    return absl::OkStatus();
  }
  // The sender's second look from now is sure to have seen it.
  const uint64_t looks = queue_.looks() + 2;
  while (queue_.state() == ConnectionState::kOutage && queue_.looks() < looks) {
    EMA_RETURN_IF_ERROR(forever_.Pause());
  }
  return absl::OkStatus();
}

absl::Status TrainerRun::ProbeGpus(const std::set<int>& gpus) {
  if (!session_->transports().NeedsProbe(gpus)) return absl::OkStatus();
  EMA_RETURN_IF_ERROR(Drain());
  if (queue_.state() != ConnectionState::kUp) return absl::OkStatus();
  absl::Status probed = session_->ProbeGpus(gpus, PatienceOf(options_.client), notify_);
  if (!absl::IsUnavailable(probed)) return probed;
  queue_.NoteOutage(probed);
  return absl::OkStatus();
}

absl::StatusOr<bool> TrainerRun::HasReconnected(const absl::Status& outcome,
                                                uint64_t reconnections) {
  if (absl::IsCancelled(outcome)) return outcome;
  if (IsTimeout(outcome)) {
    queue_.NoteOutage(outcome);
    return false;
  }
  queue_.Submit(CheckJob{outcome});
  EMA_RETURN_IF_ERROR(Drain());
  return queue_.reconnections() != reconnections;
}

absl::StatusOr<Snapshot> TrainerRun::GetSnapshot(
    absl::FunctionRef<absl::StatusOr<Snapshot>()> take) {
  absl::StatusOr<Snapshot> snapshot;
  // A daemon that has just restored the run serves an older step, until the run is claimed again.
  for (int tries = 0;; ++tries) {
    EMA_RETURN_IF_ERROR(told_failure_);
    const uint64_t reconnections = queue_.reconnections();
    snapshot = take();
    EMA_ASSIGN_OR_RETURN(const bool again, HasReconnected(snapshot.status(), reconnections));
    if (IsTimeout(snapshot.status())) return snapshot;
    EMA_RETURN_IF_ERROR(Collect());
    if (!again && told_failure_.ok()) break;
    if (tries == kMostReconnections) {
      return snapshot.ok() ? absl::UnavailableError("the daemon keeps ending") : snapshot;
    }
  }
  if (!snapshot.ok() || snapshot->run_id == session_->welcome().run_id) return snapshot;
  return absl::PermissionDeniedError("another trainer has replaced it");
}

absl::Status TrainerRun::End(bool failed, const TrainerTimes& times) {
  EMA_RETURN_IF_ERROR(AwaitDaemonThatIsBack());
  absl::Status status =
      queue_.state() == ConnectionState::kUp ? Finish(failed, times) : absl::OkStatus();
  if (absl::IsCancelled(status) || queue_.state() != ConnectionState::kOutage) return status;
  EMA_RETURN_IF_ERROR(ReportLoss());
  return status;
}

absl::Status TrainerRun::ReportLoss() const {
  if (!HasStepsAtRisk()) return absl::OkStatus();
  const absl::Status outage = queue_.lasting_failure();
  const std::string steps = absl::StrCat("steps ", session_->safe_step() + 1, " to ", pushed_.step);
  if (IsTimeout(outage) && !session_->lost_daemon()) {
    notify_(Notice::Kind::kNotDurable,
            absl::StrCat(steps,
                         " are in no checkpoint that the trainer has heard of, and are lost "
                         "unless the daemon recovers: ",
                         outage.message()));
    return absl::OkStatus();
  }
  const std::string text = absl::StrCat(
      steps, " are lost, since they are in no checkpoint that the trainer has heard of: ",
      outage.message());
  if (options_.on_error == OnError::kRaise) return absl::UnavailableError(text);
  notify_(Notice::Kind::kWarning, text);
  return absl::OkStatus();
}

absl::Status TrainerRun::Finish(bool failed, const TrainerTimes& times) {
  absl::Status status;
  for (int tries = 0; tries <= kMostReconnections; ++tries) {
    const uint64_t reconnections = queue_.reconnections();
    status = session_->Finish(failed, times, PatienceOf(options_.client), notify_);
    if (status.ok()) break;
    EMA_ASSIGN_OR_RETURN(const bool again, HasReconnected(status, reconnections));
    if (!again) break;
  }
  const JobQueue::Report report = queue_.TakeReport();
  for (const Notice& notice : report.notices) notify_(notice.kind, notice.text);
  if (!report.new_failure.ok()) status = report.new_failure;
  // Every push was applied. If the model has since been deleted or taken, there is no run to end.
  if (IsLossOfRun(status)) return absl::OkStatus();
  return absl::IsCancelled(status) ? status : Judge(status);
}

}  // namespace ema
