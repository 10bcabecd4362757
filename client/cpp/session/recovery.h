// Gets a run back, after a cut connection or from a new daemon.

#ifndef EMA_CLIENT_CPP_SESSION_RECOVERY_H_
#define EMA_CLIENT_CPP_SESSION_RECOVERY_H_

#include <optional>

#include "client/cpp/session/job_queue.h"
#include "client/cpp/session/session.h"

namespace ema {

// It keeps the daemon's newest version where it can, and hands that to the next. For the sender's
// thread.
class Recovery {
 public:
  // The arguments outlive it. `session` has just been opened.
  Recovery(Session& session, JobQueue& queue, const Patience& patience)
      : session_(session), queue_(queue), patience_(patience), kept_(session.TakeVersion(0)) {}

  // Call it when a push's loan has ended, and before the next push. `answer` is the daemon's.
  void Conclude(const PushJob& job, const absl::StatusOr<Session::Answer>& answer);

  // Whether a daemon may still need the weights of the last push.
  bool has_unfinished_step() const { return unfinished_.has_value(); }

  // Whether the run has to be claimed again, as far as that can be told after a call that ended
  // with `outcome`. Over TCP it may ask the daemon, and one that is hung is an error.
  absl::StatusOr<bool> IsCut(const absl::Status& outcome);

  // Claims the run again: with the version that was kept if the daemon is a new one, and otherwise
  // at whatever version the daemon has. UNAVAILABLE if none is back within `wait` seconds. `job` is
  // the push that was cut short, or null.
  absl::Status Reconnect(const PushJob* job, double wait);

  // IsCut, and if it is, Reconnect.
  absl::StatusOr<bool> Mend(const absl::Status& outcome);

  // While no job is pending: tries once for a daemon if one is missing, and so may end an outage.
  void Look();

 private:
  // For a job that has been committed. With no version, the one that was kept is of no more use.
  void Keep(const PushJob& job, std::optional<KeptVersion> version);
  // The daemon has ended the update that the kept version was waiting for.
  void NoteFinished();
  // Commits a push whose version was complete when its daemon died, or had begun to slide.
  void Salvage(const PushJob* job);
  absl::Status Rejoin();

  Session& session_;
  JobQueue& queue_;
  const Patience& patience_;
  std::optional<KeptVersion> kept_;
  // While tracks of `kept_` may be sliding: what a daemon needs to finish them.
  std::optional<PushedWeights> unfinished_;
  uint32_t kept_ticket_ = 0;
};

}  // namespace ema

#endif  // EMA_CLIENT_CPP_SESSION_RECOVERY_H_
