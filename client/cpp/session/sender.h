// The thread that talks to the daemon, so that the trainer does not.

#ifndef EMA_CLIENT_CPP_SESSION_SENDER_H_
#define EMA_CLIENT_CPP_SESSION_SENDER_H_

#include <atomic>
#include <deque>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "client/cpp/session/session.h"
#include "common/base/mutex.h"

namespace ema {

// Sends pushes one at a time, in order, and takes the run to the next daemon if this one goes. When
// none has made progress for `timeout`, an outage begins: every push is revoked and dropped at
// once, until a daemon answers again. So an outage costs the trainer one timeout, however long it
// lasts. Thread-safe.
class Sender {
 public:
  // What has happened since the last report.
  struct Report {
    std::vector<Notice> notices;
    absl::Status new_failure;
    absl::Status lasting_failure;  // Why pushes are being dropped, if they are.
  };

  Sender(std::unique_ptr<Session> session, double timeout);

  // Revokes the pushes that are left.
  ~Sender();

  // Pushing and reconnecting are the sender's.
  Session& session() const { return *session_; }

  // The job's commit word is open. Whatever happens, it ends up committed or revoked.
  void Submit(PushJob job);

  // Begins an outage that a call on another thread has met, while no push is pending.
  void NoteOutage(const absl::Status& failure);

  // How often the run has been claimed again.
  uint64_t reconnections() const { return reconnections_; }

  // How often it has looked for a daemon during an outage.
  uint64_t recoveries() const { return recoveries_; }

  absl::Status lasting_failure() const;
  bool IsDropping() const { return !lasting_failure().ok(); }
  bool IsPending(uint64_t number) const;
  // Waits for one slice, or until no job up to `number` is pending, and says whether none is.
  bool WaitASlice(uint64_t number) const;

  Report TakeReport();

 private:
  void Run();
  // Waits, for as long as it takes, until the trainer's side of the push is complete.
  absl::Status AwaitWeights(const PushJob& job) const;
  absl::Status Send(const PushJob& job);
  // Pushes it, and again after each reconnection that calls for that.
  absl::StatusOr<Session::Answer> Deliver(const PushJob& job);
  absl::Status Reconnect(const PushJob* job, double wait);
  void Tell(Notice::Kind kind, const std::string& text);
  void Fail(const absl::Status& status) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Looks once for a daemon, while no push waits for one.
  void Recover() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool Pending(uint64_t number) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::unique_ptr<Session> session_;
  std::atomic<bool> stopping_ = false;
  const Patience patience_;
  std::atomic<uint64_t> reconnections_ = 0;
  std::atomic<uint64_t> recoveries_ = 0;
  uint64_t rejected_in_a_row_ = 0;  // Only the thread uses it.

  mutable Mutex mutex_;
  CondVar submitted_;
  mutable CondVar finished_;
  std::deque<PushJob> jobs_ ABSL_GUARDED_BY(mutex_);
  Report report_ ABSL_GUARDED_BY(mutex_);
  // Whether the last failure came from NoteOutage, and so is no news once the outage is over.
  bool caller_knows_failure_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace ema

#endif  // EMA_CLIENT_CPP_SESSION_SENDER_H_
