#include "client/cpp/session/sender.h"

#include <bit>
#include <utility>

#include "common/base/reason.h"
#include "common/base/status.h"
#include "common/base/stopwatch.h"

namespace ema {
namespace {

constexpr std::chrono::milliseconds kRetryInterval(250);
// A wait in the driver could not be ended if the trainer's GPU hung, so its event is polled.
constexpr std::chrono::microseconds kGpuPoll(200);
// A run that has diverged is rejected at every step. Past this, only each doubling is warned of.
constexpr uint64_t kRejectionsAllWarnedOf = 8;

void Revoke(const PushJob& job) {
  if (job.slot) job.slot->Word(job.number).Revoke();
}

}  // namespace

Sender::Sender(std::unique_ptr<Session> session, double timeout)
    : session_(std::move(session)),
      patience_{timeout,
                [this] { return stopping_ ? absl::CancelledError("closed") : absl::OkStatus(); }},
      thread_([this] { Run(); }) {}

Sender::~Sender() {
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
    for (const PushJob& job : jobs_) Revoke(job);
  }
  submitted_.NotifyAll();
  thread_.join();
}

void Sender::Submit(PushJob job) {
  {
    const MutexLock lock(mutex_);
    if (!report_.lasting_failure.ok()) return Revoke(job);
    jobs_.push_back(std::move(job));
  }
  submitted_.NotifyAll();
}

bool Sender::Pending(uint64_t number) const {
  return !jobs_.empty() && jobs_.front().number <= number;
}

void Sender::NoteOutage(const absl::Status& failure) {
  {
    const MutexLock lock(mutex_);
    Fail(failure);
    caller_knows_failure_ = true;
  }
  submitted_.NotifyAll();
}

absl::Status Sender::lasting_failure() const {
  const MutexLock lock(mutex_);
  return report_.lasting_failure;
}

bool Sender::IsPending(uint64_t number) const {
  const MutexLock lock(mutex_);
  return Pending(number);
}

bool Sender::WaitASlice(uint64_t number) const {
  const MutexLock lock(mutex_);
  if (Pending(number)) finished_.WaitFor(mutex_, kWaitSlice);
  return !Pending(number);
}

Sender::Report Sender::TakeReport() {
  const MutexLock lock(mutex_);
  return std::exchange(report_, {.lasting_failure = report_.lasting_failure});
}

void Sender::Run() {
  YieldToTrainer();
  const MutexLock lock(mutex_);
  while (!stopping_) {
    if (jobs_.empty()) {
      submitted_.WaitFor(mutex_, kRetryInterval);
      if (jobs_.empty() && !stopping_) Recover();
    } else {
      PushJob& job = jobs_.front();  // A deque does not move it when others are added.
      mutex_.Unlock();
      job.retired.clear();
      const absl::Status status = Send(job);
      mutex_.Lock();
      // The failure is on record before the trainer is woken by the revoke.
      if (!status.ok()) {
        Fail(status);
        Revoke(job);
        session_->Conclude(job);
      }
      do {
        Revoke(jobs_.front());
        jobs_.pop_front();
      } while (!jobs_.empty() && !report_.lasting_failure.ok());
      finished_.NotifyAll();
    }
  }
}

absl::Status Sender::AwaitWeights(const PushJob& job) const {
  for (const SideStream::Issued& issued : job.side_copies) {
    while (issued.wait_for(kWaitSlice) != std::future_status::ready) {
      EMA_RETURN_IF_ERROR(patience_.check_interrupt());
    }
    EMA_RETURN_IF_ERROR(issued.get());
  }
  while (true) {
    EMA_ASSIGN_OR_RETURN(const bool filled, job.slot->IsFilled());
    if (filled) break;
    EMA_RETURN_IF_ERROR(patience_.check_interrupt());
    std::this_thread::sleep_for(kGpuPoll);
  }
  if (job.as_delta) session_->Encode(job);
  const CommitWord word = job.slot->Word(job.number);
  if (job.verdict_first && word.Advance(PushState::kLent, PushState::kRead)) {
    while (word.state() == PushState::kRead) word.WaitWhile(PushState::kRead, kRetryInterval);
  }
  return absl::OkStatus();
}

absl::Status Sender::Send(const PushJob& job) {
  if (job.check) {
    EMA_ASSIGN_OR_RETURN(const bool is_cut, session_->IsCut(*job.check, patience_));
    return is_cut ? Reconnect(nullptr, patience_.timeout) : absl::OkStatus();
  }
  // To a daemon that never saw the step, its repeat would be a push without weights.
  if (!job.plan && job.step != session_->answered_step()) return absl::OkStatus();
  if (job.plan) EMA_RETURN_IF_ERROR(AwaitWeights(job));
  EMA_ASSIGN_OR_RETURN(Session::Answer answer, Deliver(job));
  // A loan that was read and not committed may have a verdict yet to come.
  Revoke(job);
  session_->Conclude(job);
  if (answer.applied) rejected_in_a_row_ = 0;
  if (answer.rejected && ++rejected_in_a_row_ > kRejectionsAllWarnedOf) {
    if (!std::has_single_bit(rejected_in_a_row_)) return absl::OkStatus();
    for (std::string& warning : answer.warnings) {
      absl::StrAppend(&warning, "; that makes ", rejected_in_a_row_, " pushes in a row");
    }
  }
  for (const std::string& warning : answer.warnings) Tell(Notice::Kind::kWarning, warning);
  return absl::OkStatus();
}

absl::StatusOr<Session::Answer> Sender::Deliver(const PushJob& job) {
  std::optional<Stopwatch> failing;
  while (true) {
    absl::StatusOr<Session::Answer> answer = session_->Push(job, patience_);
    if (answer.ok()) return answer;
    EMA_ASSIGN_OR_RETURN(const bool is_cut, session_->IsCut(answer.status(), patience_));
    if (!is_cut) return answer;
    // A push that ends every daemon is not tried for ever.
    if (failing && failing->Seconds() > patience_.timeout) {
      return Reworded(answer.status(), absl::StatusCode::kUnavailable, answer.status().message());
    }
    EMA_RETURN_IF_ERROR(Reconnect(&job, patience_.timeout));
    if (!session_->PrepareReplay(job)) return Session::Answer();
    if (!failing) failing.emplace();
  }
}

absl::Status Sender::Reconnect(const PushJob* job, double wait) {
  const auto tell = [this](Notice::Kind kind, const std::string& text) { Tell(kind, text); };
  EMA_RETURN_IF_ERROR(session_->Reconnect(job, wait, patience_, tell));
  ++reconnections_;
  return absl::OkStatus();
}

void Sender::Tell(Notice::Kind kind, const std::string& text) {
  const MutexLock lock(mutex_);
  report_.notices.push_back({kind, text});
}

void Sender::Fail(const absl::Status& status) {
  report_.new_failure = status;
  caller_knows_failure_ = false;
  if (absl::IsUnavailable(status) || absl::IsNotFound(status) || absl::IsPermissionDenied(status)) {
    report_.lasting_failure = status;
  }
}

void Sender::Recover() {
  const bool in_outage = absl::IsUnavailable(report_.lasting_failure);
  if (!in_outage && !report_.lasting_failure.ok()) return;
  mutex_.Unlock();
  const bool tries = session_->HasLostDaemon() || in_outage;
  const absl::Status status = tries ? Reconnect(nullptr, 0) : absl::OkStatus();
  mutex_.Lock();
  ++recoveries_;
  if (absl::IsNotFound(status) || absl::IsPermissionDenied(status)) Fail(status);
  if (!in_outage || !status.ok()) return;
  if (caller_knows_failure_) report_.new_failure = status;
  report_.lasting_failure = status;
  report_.notices.push_back(
      {Notice::Kind::kWarning,
       absl::StrCat("the daemon answers again; the steps that it missed are a gap",
                    session_->transports().shadow_gpu().empty()
                        ? ""
                        : ", but one that its GPU had begun stays in, and may have mixed in later "
                          "weights")});
}

}  // namespace ema
