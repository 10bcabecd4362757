#include "client/cpp/session/job_queue.h"

#include <algorithm>
#include <utility>

namespace ema {
namespace {

void Revoke(const Job& job) {
  if (const auto* push = std::get_if<PushJob>(&job)) push->loan.Revoke();
}

}  // namespace

absl::Status JobQueue::lasting_failure() const {
  const MutexLock lock(mutex_);
  return report_.lasting_failure;
}

void JobQueue::Submit(Job job) {
  {
    const MutexLock lock(mutex_);
    if (state_ != ConnectionState::kUp) return Revoke(job);
    jobs_.push_back(std::move(job));
  }
  submitted_.NotifyAll();
}

bool JobQueue::Pending(const Slot* slot) const {
  return std::ranges::any_of(jobs_, [&](const Job& job) {
    const auto* push = std::get_if<PushJob>(&job);
    return slot == nullptr || (push != nullptr && push->loan.slot().get() == slot);
  });
}

bool JobQueue::IsPending(const Slot* slot) const {
  const MutexLock lock(mutex_);
  return Pending(slot);
}

absl::Status JobQueue::AwaitDone(const Slot* slot, const Patience& patience) const {
  return Await(patience, [&] {
    const MutexLock lock(mutex_);
    if (Pending(slot)) done_.WaitFor(mutex_, kWaitSlice);
    return !Pending(slot);
  });
}

JobQueue::Report JobQueue::TakeReport() {
  const MutexLock lock(mutex_);
  return std::exchange(report_, {.lasting_failure = report_.lasting_failure});
}

void JobQueue::Close() {
  const MutexLock lock(mutex_);
  state_ = ConnectionState::kClosed;
  for (const Job& job : jobs_) Revoke(job);
  submitted_.NotifyAll();
}

Job* JobQueue::Next(std::chrono::milliseconds time) {
  const MutexLock lock(mutex_);
  if (jobs_.empty() && state_ != ConnectionState::kClosed) submitted_.WaitFor(mutex_, time);
  return jobs_.empty() || state_ == ConnectionState::kClosed ? nullptr : &jobs_.front();
}

bool JobQueue::HasMore() const {
  const MutexLock lock(mutex_);
  return jobs_.size() > 1;
}

void JobQueue::Pop() {
  const MutexLock lock(mutex_);
  do {
    Revoke(jobs_.front());
    jobs_.pop_front();
  } while (!jobs_.empty() && state_ != ConnectionState::kUp);
  done_.NotifyAll();
}

void JobQueue::Tell(Notice::Kind kind, const std::string& text) {
  const MutexLock lock(mutex_);
  report_.notices.push_back({kind, text});
}

void JobQueue::Record(const absl::Status& failure, bool is_known) {
  const MutexLock lock(mutex_);
  report_.new_failure = failure;
  trainer_knows_failure_ = is_known;
  if (state_ == ConnectionState::kClosed) return;
  if (!absl::IsUnavailable(failure) && !IsLossOfRun(failure)) return;
  state_ = IsLossOfRun(failure) ? ConnectionState::kRunLost : ConnectionState::kOutage;
  report_.lasting_failure = failure;
  submitted_.NotifyAll();
}

void JobQueue::EndOutage(const std::string& warning) {
  const MutexLock lock(mutex_);
  if (state_ != ConnectionState::kOutage) return;
  state_ = ConnectionState::kUp;
  report_.lasting_failure = absl::OkStatus();
  if (trainer_knows_failure_) report_.new_failure = absl::OkStatus();
  report_.notices.push_back({Notice::Kind::kWarning, warning});
}

}  // namespace ema
