// One run as the trainer's thread sees it: its steps, and what becomes of them.

#ifndef EMA_CLIENT_CPP_TRACKER_TRAINER_RUN_H_
#define EMA_CLIENT_CPP_TRACKER_TRAINER_RUN_H_

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "client/cpp/session/sender.h"
#include "ema/tracker.h"

namespace ema {

// No wait here has a timeout of its own. The sender enforces that, and so ends them. For one
// thread.
class TrainerRun {
 public:
  // `options` outlives it.
  TrainerRun(std::unique_ptr<Session> session, const TrackerOptions& options, Notify notify);

  const Session& session() const { return *session_; }
  JobQueue& queue() { return queue_; }

  // The last push that was accepted.
  const Position& pushed() const { return pushed_; }
  void Accept(const Position& position) {
    pushed_ = position;
    needs_step_ = false;
  }
  // The step of the last push that was due, or else that at which the run began.
  int64_t last_due() const { return last_due_; }
  void set_last_due(int64_t step) { last_due_ = step; }
  // The last push that was due.
  const std::optional<PushHeader>& last_if_skipped() const { return last_if_skipped_; }
  // Each push that is due calls this first, and then perhaps Skip.
  void NoteDue() { last_if_skipped_.reset(); }
  void Skip(PushHeader header) {
    header.busy = ++busy_;
    last_if_skipped_ = header;
    queue_.Submit(SkipJob{std::move(header)});
  }
  // Whether the next push must name its step, as the first after a resume must.
  bool needs_step() const { return needs_step_; }
  void set_needs_step(bool needs) { needs_step_ = needs; }
  // Checks a push against the last one. One that was skipped can be made again.
  absl::StatusOr<PushHeader> HeaderFor(const PushOptions& push) const;

  // Passes on what the sender has to say. A failure is an error or a warning, by `on_error`.
  absl::Status Collect();
  // Whether the last Collect found that jobs are being dropped.
  bool has_told_failure() const { return !told_failure_.ok(); }

  // During an outage, so that a call does not fail if a daemon came back a moment ago.
  absl::Status AwaitDaemonThatIsBack() const;

  // The rest may wait for the jobs, so no loan may be awaiting its verdict.

  absl::Status Drain() const { return queue_.AwaitDone(nullptr, forever_); }
  // Of those that weights have moved to since the registration. It may begin an outage.
  absl::Status ProbeGpus(const std::set<int>& gpus);
  // Call it after Drain and Collect. `take` asks the daemon, and may be called again.
  absl::StatusOr<Snapshot> GetSnapshot(absl::FunctionRef<absl::StatusOr<Snapshot>()> take);
  absl::Status End(bool failed, const TrainerTimes& times);

  // Whether any step would go with the daemon.
  bool HasStepsAtRisk() const {
    return !options_.transient && session_->safe_step() < pushed_.step;
  }

 private:
  // After a call of the trainer's own that ended with `outcome`: has the sender claim the run again
  // if need be, and says whether it has done that since it counted `reconnections`.
  absl::StatusOr<bool> HasReconnected(const absl::Status& outcome, uint64_t reconnections);
  absl::Status Finish(bool failed, const TrainerTimes& times);
  // At the end of a run that is in an outage: tells which steps go with the daemon.
  absl::Status ReportLoss() const;
  // What a failure of the daemon means for the trainer.
  absl::Status Judge(const absl::Status& failure) const;

  const TrackerOptions& options_;
  const Notify notify_;
  const Patience forever_{kForever, options_.client.check_interrupt};
  const std::unique_ptr<Session> session_;
  Position pushed_ = session_->answered();
  int64_t last_due_ = pushed_.step;
  bool needs_step_ = session_->welcome().resumed;
  std::optional<PushHeader> last_if_skipped_;
  int64_t busy_ = 0;
  absl::Status told_failure_;
  JobQueue queue_;
  std::jthread sender_ = StartSender(*session_, queue_, options_);
};

}  // namespace ema

#endif  // EMA_CLIENT_CPP_TRACKER_TRAINER_RUN_H_
