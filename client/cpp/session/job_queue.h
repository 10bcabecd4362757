// All that passes between a trainer's thread and its sender's.

#ifndef EMA_CLIENT_CPP_SESSION_JOB_QUEUE_H_
#define EMA_CLIENT_CPP_SESSION_JOB_QUEUE_H_

#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "client/cpp/capture/capture_plan.h"
#include "client/cpp/capture/side_stream.h"
#include "client/cpp/capture/wait_meter.h"
#include "client/cpp/lending/loan.h"
#include "client/cpp/session/cast.h"
#include "common/base/mutex.h"

namespace ema {

// How far a run has come.
struct Position {
  int64_t step = 0;
  int64_t samples = 0;
};

// What a push tells the daemon besides its weights.
struct PushHeader : Position {
  int64_t previous_step = 0;
  DecayOverrides decays;
  TrainerTimes times;
  int64_t busy = 0;  // The pushes that were skipped so far.
};

// Where a push's weights are.
struct PushedWeights {
  std::shared_ptr<const CapturePlan> plan;
  Loan loan;
};

using Casts = std::vector<std::shared_ptr<Cast>>;

struct PushJob : PushedWeights {
  PushHeader header;
  std::vector<SideStream::Issued> side_copies;  // Into the loan's slot.
  std::shared_ptr<SideStream::Permit> permit;   // For those.
  bool as_delta = false;
  bool is_finite = false;  // As far as the plan checks that.
  Casts casts;             // To be filled with what it leads to.
};

// A push that would have had to wait. The next one carries its decay.
struct SkipJob {
  PushHeader header;
};

// The last step again, which is only counted.
struct RepeatJob {
  PushHeader header;
};

// Makes sure that the daemon still has the run, after a call of the trainer's that ended so.
struct CheckJob {
  absl::Status outcome;
};

// Freeing a slot may wait for the GPU, which the trainer must not.
struct FreeJob {
  std::vector<std::shared_ptr<const Slot>> slots;
};

using Job = std::variant<PushJob, SkipJob, RepeatJob, CheckJob, FreeJob>;

// In any state but kUp, each job is dropped at once and its loan is revoked. So an outage costs the
// trainer one timeout, however long it lasts.
enum class ConnectionState : uint8_t {
  kUp,       // Also while the sender waits for a daemon, within the timeout.
  kOutage,   // From an UNAVAILABLE until a daemon has the run again.
  kRunLost,  // The model was deleted, or another trainer has it.
  kClosed,
};

// Jobs one way, in order, and the news of them the other. Thread-safe, with one sender.
class JobQueue {
 public:
  // What has happened since the last report.
  struct Report {
    std::vector<Notice> notices;
    absl::Status new_failure;
    absl::Status lasting_failure;  // As at the time of the report.
  };

  ConnectionState state() const { return state_; }
  // What has brought it to kOutage or kRunLost. OK while it is up.
  absl::Status lasting_failure() const;
  // How often the run has been claimed again, and how often an idle sender has looked for a daemon.
  uint64_t reconnections() const { return reconnections_; }
  uint64_t looks() const { return looks_; }

  // For the trainer's thread.

  void Submit(Job job);
  // Whether a job that uses `slot` is pending, or with null, any job.
  bool IsPending(const Slot* slot) const;
  absl::Status AwaitDone(const Slot* slot, const Patience& patience) const;
  Report TakeReport();
  // As Fail, for a call of the trainer's own. That is no news once the outage is over.
  void NoteOutage(const absl::Status& failure) { Record(failure, /*is_known=*/true); }
  // Revokes the loans that are left.
  void Close();

  // For the sender's thread.

  // The oldest job, which stays pending and in its place until Pop. Null if none has come within
  // `time`, or sooner if the state has changed.
  Job* Next(std::chrono::milliseconds time);
  // Whether any job waits behind that one.
  bool HasMore() const;
  // Revokes that job's loan, unless it is committed.
  void Pop();
  void Tell(Notice::Kind kind, const std::string& text);
  // Its code decides the next state. Most are of one job only, and leave the state as it is.
  void Fail(const absl::Status& failure) { Record(failure, /*is_known=*/false); }
  void EndOutage(const std::string& warning);
  void CountReconnection() { ++reconnections_; }
  void CountLook() { ++looks_; }

 private:
  void Record(const absl::Status& failure, bool is_known) ABSL_LOCKS_EXCLUDED(mutex_);
  bool Pending(const Slot* slot) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  std::atomic<ConnectionState> state_ = ConnectionState::kUp;  // Written under the mutex.
  std::atomic<uint64_t> reconnections_ = 0;
  std::atomic<uint64_t> looks_ = 0;
  mutable Mutex mutex_;
  CondVar submitted_;
  mutable CondVar done_;
  std::deque<Job> jobs_ ABSL_GUARDED_BY(mutex_);
  Report report_ ABSL_GUARDED_BY(mutex_);
  bool trainer_knows_failure_ ABSL_GUARDED_BY(mutex_) = false;
};

// Whether an error leads to kRunLost.
inline bool IsLossOfRun(const absl::Status& status) {
  return absl::IsNotFound(status) || absl::IsPermissionDenied(status);
}

}  // namespace ema

#endif  // EMA_CLIENT_CPP_SESSION_JOB_QUEUE_H_
