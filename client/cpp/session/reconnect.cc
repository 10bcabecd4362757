// The part of a Session that gets its run back, after a cut connection or from a new daemon.

#include <algorithm>
#include <thread>
#include <utility>

#include "client/cpp/launch/autostart.h"
#include "client/cpp/session/initial_state.h"
#include "client/cpp/session/session.h"
#include "common/base/status.h"
#include "common/base/stopwatch.h"
#include "ema/v1/service.pb.h"

namespace ema {
namespace {

// The wait for a daemon is cut into rounds of this length, in each of which one may be started.
constexpr double kRoundSeconds = 1;

}  // namespace

bool Session::HasLostDaemon() {
  const LocalLink* link = transports_->link();
  if (link != nullptr && link->HasEnded()) lost_daemon_ = true;
  return lost_daemon_ && !finished_;
}

absl::StatusOr<bool> Session::IsCut(const absl::Status& outcome, const Patience& patience) {
  if (HasLostDaemon()) return true;
  if (finished_ || absl::IsCancelled(outcome) || IsTimeout(outcome)) return false;
  if (absl::IsUnavailable(outcome)) return true;
  if (transports_->link() != nullptr) return false;

  // A daemon that has restored the run, or has seen its connection end, counts it as crashed.
  v1::StatsRequest request;
  request.set_name(options_.name);
  v1::StatsResponse response;
  absl::Status asked = channel_->Unary("Stats", request, response, patience);
  if (IsTimeout(asked)) return asked;  // The outage has had its one timeout.
  return !asked.ok() || response.models_size() != 1 ||
         response.models(0).state() != v1::RUN_STATE_RUNNING;
}

absl::Status Session::Reconnect(const PushJob* job, double wait, const Patience& patience,
                                const Notify& notify) {
  for (double waited = 0;;) {
    if (job != nullptr && HasLostDaemon()) EMA_RETURN_IF_ERROR(Salvage(*job, patience));
    const Stopwatch round;
    const absl::StatusOr<std::optional<std::string>> started = EnsureDaemon(
        *channel_, options_.daemon_program,
        {std::clamp(patience.timeout - waited, 0.0, kRoundSeconds), patience.check_interrupt});
    if (started.ok() && *started) notify(Notice::Kind::kDaemonStarted, **started);
    absl::Status status = started.status();
    if (status.ok()) {
      // A daemon that was stopping may have taken this long to go.
      if (job != nullptr && HasLostDaemon()) EMA_RETURN_IF_ERROR(Salvage(*job, patience));
      status = Rejoin(patience, notify);
      const LocalLink* link = transports_->link();
      const bool died_again = link != nullptr && link->HasEnded();
      if (status.ok() || absl::IsCancelled(status) || absl::IsUnauthenticated(status) ||
          IsTimeout(status)) {
        return status;
      }
      if (!absl::IsUnavailable(status) && !died_again) return status;
    } else if (!absl::IsUnavailable(status)) {
      return status;
    }
    waited += round.Seconds();
    if (waited >= wait) {
      return absl::UnavailableError(absl::StrCat(
          "lost the daemon at ", channel_->address().text, ", and none was back within ",
          patience.timeout, " s; start one with: emad --listen ", channel_->address().text));
    }
    EMA_RETURN_IF_ERROR(patience.Pause());
    waited += std::chrono::duration<double>(kWaitSlice).count();
  }
}

absl::Status Session::Salvage(const PushJob& job, const Patience& patience) {
  if (!job.plan || !KeepsVersions() || kept_job_ == job.number) return absl::OkStatus();
  std::optional<KeptVersion> version =
      transports_->link()->TakeVersion(static_cast<uint32_t>(job.number));
  const CommitWord word = job.slot->Word(job.number);
  if (version) {
    // The loan was read to its end, so this does what the daemon would have done next.
    word.Advance(PushState::kLent, PushState::kRead);
    while (word.state() == PushState::kRead) {
      EMA_RETURN_IF_ERROR(patience.check_interrupt());
      word.WaitWhile(PushState::kRead, kWaitSlice);
    }
    word.Advance(PushState::kConfirmed, PushState::kCommitted);
  }
  // Without its version, a step that was committed is a gap or a replay. The daemon has died before
  // it could write over the version that is kept.
  if (version && word.state() == PushState::kCommitted) Keep(job, std::move(version));
  return absl::OkStatus();
}

absl::Status Session::Rejoin(const Patience& patience, const Notify& notify) {
  const MutexLock lock(link_mutex_);
  if (lost_daemon_ && transports_->link()->HasEnded()) {
    absl::StatusOr<std::unique_ptr<LocalLink>> link = LocalLink::Connect(*channel_, patience);
    if (absl::IsNotFound(link.status())) return absl::UnavailableError(link.status().message());
    EMA_RETURN_IF_ERROR(link.status());
    transports_->Relink(*std::move(link));
  }
  std::unique_ptr<Call> attachment;
  EMA_ASSIGN_OR_RETURN(const uint64_t connection_id, Attach(attachment, patience));

  InitialState initial{manifest_};
  if (lost_daemon_ && kept_) {
    EMA_ASSIGN_OR_RETURN(initial, FromKeptVersion(*kept_, manifest_, options_.shadow_dtype));
    initial.lineage = welcome_.lineage;
    initial.step = answered_step_;
    initial.samples = answered_samples_;
  }
  v1::RegisterRequest request = Header(initial, connection_id);
  v1::RegisterHeader& header = *request.mutable_header();
  header.set_shadow_device("cpu");  // Only such a version is kept.
  header.set_send_version(header.send_version() && lost_daemon_);
  header.mutable_recovery()->set_run_id(welcome_.run_id);
  header.mutable_recovery()->set_tracker_id(welcome_.tracker_id);
  header.mutable_recovery()->set_since(welcome_.since);
  const int64_t answered = answered_step_;
  const absl::StatusOr<v1::RegisterResponse> response = Register(request, initial, patience);
  if (absl::IsNotFound(response.status())) {
    return AboutModel(
        absl::NotFoundError("it was deleted, or its daemon was restarted with no checkpoint of "
                            "this run; load_state_dict starts it again from a saved state"),
        options_.name);
  }
  EMA_RETURN_IF_ERROR(response.status());
  attachment_ = std::move(attachment);
  if (response->gpu_uuid() != transports_->shadow_gpu()) transports_->GiveUpOnGpus();

  const bool is_new = lost_daemon_.exchange(false);
  if (answered_step_ < answered) {
    notify(Notice::Kind::kWarning,
           absl::StrCat("the daemon was restarted from its checkpoint of step ", answered_step_,
                        ", so the steps from there to ", answered, " are a gap"));
  } else if (is_new || transports_->link() == nullptr) {
    notify(Notice::Kind::kRecovered,
           absl::StrCat(is_new ? "a new daemon at " : "reconnected to ", channel_->address().text,
                        is_new ? " has the run" : "", ", whole up to step ", answered_step_));
  }
  return absl::OkStatus();
}

bool Session::PrepareReplay(const PushJob& job) const {
  if (!job.plan || job.step <= answered_step_) return false;
  const CommitWord word = job.slot->Word(job.number);
  // The trainer does not write to what it has lent until the word has moved.
  if (!job.plan->lent_regions.empty() && !job.as_delta) return word.state() == PushState::kLent;
  if (word.state() == PushState::kCommitted) word.Open(PushState::kConfirmed);
  return word.state() != PushState::kRevoked;
}

}  // namespace ema
