// The thread that talks to the daemon, so that the trainer does not.

#ifndef EMA_CLIENT_CPP_SESSION_SENDER_H_
#define EMA_CLIENT_CPP_SESSION_SENDER_H_

#include <thread>

#include "client/cpp/session/job_queue.h"
#include "client/cpp/session/recovery.h"
#include "client/cpp/session/session.h"

namespace ema {

// Does the queue's jobs one at a time. A job fails when no daemon has made progress for `timeout`.
class Sender {
 public:
  // `session` and `queue` outlive it.
  Sender(Session& session, JobQueue& queue, double timeout);
  // Closes the queue.
  ~Sender();

 private:
  void Run();
  void Do(const PushJob& job);
  void Do(const RepeatJob& job);
  void Do(const CheckJob& job);
  static void Do(FreeJob& job) { job.slots.clear(); }

  // Waits, for as long as it takes, until the trainer's side of the push is complete.
  absl::Status AwaitWeights(const PushJob& job);
  // Pushes it, and again after each reconnection that calls for that.
  absl::StatusOr<Session::Answer> Deliver(const PushJob& job);
  void PassOn(const absl::StatusOr<Session::Answer>& answer);

  Session& session_;
  JobQueue& queue_;
  const Patience patience_;
  Recovery recovery_;
  uint64_t rejected_in_a_row_ = 0;
  std::thread thread_;
};

}  // namespace ema

#endif  // EMA_CLIENT_CPP_SESSION_SENDER_H_
