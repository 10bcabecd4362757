#include "client/cpp/session/recovery.h"

#include <algorithm>
#include <utility>

#include "common/base/status.h"
#include "common/base/stopwatch.h"

namespace ema {
namespace {

// The wait for a daemon is cut into rounds of this length, in each of which one may be started.
constexpr double kRoundSeconds = 1;

}  // namespace

void Recovery::Conclude(const PushJob& job, const absl::StatusOr<Session::Answer>& answer) {
  if (!session_.KeepsVersions() || kept_ticket_ == job.loan.ticket()) return;
  std::optional<KeptVersion> version = session_.TakeVersion(job.loan.ticket());
  const bool may_have_begun = job.loan.is_for_good() && (!answer.ok() || answer->applied);
  if (!job.loan.is_committed() && !may_have_begun) return;
  Keep(job, std::move(version));
  if (answer.ok()) NoteFinished();
}

void Recovery::Keep(const PushJob& job, std::optional<KeptVersion> version) {
  kept_ticket_ = job.loan.ticket();
  const bool has_rules =
      session_.NoteCommit(job.header, version ? version->rules : std::vector<Rule>());
  // Past one that is missing, the rules are not known either.
  if (kept_ || has_rules) kept_ = std::move(version);
  unfinished_.reset();
  if (job.loan.is_for_good()) unfinished_.emplace(job.plan, job.loan);
}

void Recovery::NoteFinished() {
  unfinished_.reset();
  if (!kept_) return;
  for (KeptVersion::Place& place : kept_->places) place.rate.reset();
}

void Recovery::Salvage(const PushJob* job) {
  if (job == nullptr || !session_.HasLostDaemon() || !session_.KeepsVersions() ||
      kept_ticket_ == job->loan.ticket()) {
    return;
  }
  std::optional<KeptVersion> version = session_.TakeVersion(job->loan.ticket());
  if (job->loan.is_for_good()) return Keep(*job, std::move(version));
  // The daemon has died before it could write over the version that is kept. Without a whole one
  // of its own, a step that was committed is a gap or a replay.
  const auto is_unfinished = [](const KeptVersion::Place& one) { return one.rate.has_value(); };
  if (!version || std::ranges::any_of(version->places, is_unfinished)) return;
  job->loan.CommitForDaemon();
  if (job->loan.is_committed()) Keep(*job, std::move(version));
}

absl::StatusOr<bool> Recovery::IsCut(const absl::Status& outcome) {
  if (session_.HasLostDaemon()) return true;
  if (session_.is_finished() || absl::IsCancelled(outcome) || IsTimeout(outcome)) return false;
  if (absl::IsUnavailable(outcome)) return true;
  if (session_.transports().link() != nullptr) return false;
  // A daemon that has restored the run, or has seen its connection end, counts it as crashed.
  const absl::StatusOr<bool> running = session_.IsRunning(patience_);
  if (IsTimeout(running.status())) return running.status();  // The outage has had its one timeout.
  return !running.value_or(false);
}

absl::StatusOr<bool> Recovery::Mend(const absl::Status& outcome) {
  EMA_ASSIGN_OR_RETURN(const bool is_cut, IsCut(outcome));
  if (is_cut) EMA_RETURN_IF_ERROR(Reconnect(nullptr, patience_.timeout));
  return is_cut;
}

absl::Status Recovery::Reconnect(const PushJob* job, double wait) {
  const Notify tell = std::bind_front(&JobQueue::Tell, &queue_);
  for (double waited = 0;; waited += std::chrono::duration<double>(kWaitSlice).count()) {
    Salvage(job);
    EMA_RETURN_IF_ERROR(patience_.check_interrupt());
    const Stopwatch round;
    absl::Status status = session_.EnsureDaemon(
        {std::clamp(patience_.timeout - waited, 0.0, kRoundSeconds), patience_.check_interrupt},
        tell);
    if (status.ok()) {
      Salvage(job);  // A daemon that was stopping may have taken this long to go.
      status = Rejoin();
      if (status.ok() || absl::IsCancelled(status) || absl::IsUnauthenticated(status) ||
          IsTimeout(status)) {
        return status;
      }
      const LocalLink* link = session_.transports().link();
      const bool died_again = link != nullptr && link->HasEnded();
      if (!absl::IsUnavailable(status) && !died_again) return status;
    } else if (!absl::IsUnavailable(status)) {
      return status;
    }
    waited += round.Seconds();
    if (waited >= wait) {
      return absl::UnavailableError(absl::StrCat(
          "lost the daemon at ", session_.address(), ", and none was back within ",
          patience_.timeout, " s; start one with: emad --listen ", session_.address()));
    }
    EMA_RETURN_IF_ERROR(patience_.Pause());
  }
}

absl::Status Recovery::Rejoin() {
  // It is looked at now, since a daemon that is stopping ends its calls before its link.
  const bool is_new = session_.HasLostDaemon();
  const int64_t before = session_.answered().step;
  EMA_RETURN_IF_ERROR(session_.Rejoin(is_new && kept_ ? &*kept_ : nullptr, unfinished_, patience_));
  // The same daemon answers once its update has ended, and may have left that step out after all.
  const bool was_in_doubt = !is_new && unfinished_;
  kept_ = session_.TakeVersion(0);
  unfinished_.reset();
  const int64_t now = session_.answered().step;
  if (now < before && !was_in_doubt) {
    queue_.Tell(Notice::Kind::kWarning,
                absl::StrCat("the daemon was restarted from its checkpoint of step ", now,
                             ", so the steps from there to ", before, " are a gap"));
  } else if (is_new || session_.transports().link() == nullptr) {
    queue_.Tell(Notice::Kind::kRecovered,
                absl::StrCat(is_new ? "a new daemon at " : "reconnected to ", session_.address(),
                             is_new ? " has the run" : "", ", whole up to step ", now));
  }
  queue_.CountReconnection();
  return absl::OkStatus();
}

void Recovery::Look() {
  const ConnectionState state = queue_.state();
  if (state != ConnectionState::kUp && state != ConnectionState::kOutage) return;
  if (session_.HasLostDaemon() || state == ConnectionState::kOutage) {
    const bool was_lent = unfinished_ && unfinished_->loan.reader() == Loan::Reader::kDaemon;
    const bool on_gpu = !session_.transports().shadow_gpu().empty();
    const absl::Status status = Reconnect(nullptr, 0);
    if (IsLossOfRun(status)) queue_.Fail(status);
    if (status.ok() && state == ConnectionState::kOutage) {
      std::string text = "the daemon answers again; the steps that it missed are a gap";
      if (on_gpu || was_lent) {
        absl::StrAppend(&text, ", but one that ",
                        on_gpu ? "its GPU had begun" : "it had begun in place",
                        " stays in, and may have mixed in later weights");
      }
      queue_.EndOutage(text);
    }
  }
  queue_.CountLook();
}

}  // namespace ema
