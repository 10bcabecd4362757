// Decides at which pushes each teacher is written, and with which version.

#ifndef EMA_CLIENT_CPP_TRACKER_TEACHING_H_
#define EMA_CLIENT_CPP_TRACKER_TEACHING_H_

#include <memory>
#include <vector>

#include "client/cpp/tracker/capturer.h"
#include "client/cpp/tracker/teacher.h"

namespace ema {

// The version that a teacher is due is always the one before a push or the one after it. So nothing
// is pinned, and the result does not depend on timing. For one thread.
class Teaching {
 public:
  // What it is given by reference outlives it.
  Teaching(TrackedModel& model, const TrackerOptions& options, Capturer& capturer,
           LongWait& long_wait, Notify notify)
      : model_(model),
        options_(options),
        capturer_(capturer),
        long_wait_(long_wait),
        notify_(std::move(notify)) {}

  // As Tracker::Teach. Every push has been dealt with.
  absl::Status Add(const std::shared_ptr<WeightSource>& source, const TeachOptions& options,
                   TrainerRun& run);
  void Remove(const WeightSource& source);
  // When one run has taken the place of another, whose sender has ended.
  void Restart();

  // A push of `header` calls these in turn. The first changes nothing if it fails.
  absl::Status Look(const PushHeader& header);
  absl::Status WriteBefore(const PushHeader& header, TrainerRun& run);
  // Only if the push is due: those that the daemon should fill with what it leads to.
  Casts CastsFor(const PushHeader& header, const TrainerRun& run);
  absl::Status WriteAfter(const PushHeader& header, TrainerRun& run);
  // Makes the writes that an interrupt has kept WriteAfter from. Call it before the next version.
  absl::Status CatchUp(TrainerRun& run);

 private:
  // Whether, as far as can be told, it will be given the version that this push leads to.
  bool WillNeed(const Teacher& teacher, const PushHeader& header) const;
  absl::StatusOr<std::shared_ptr<Cast>> CastOf(Teacher& teacher);
  // Gives it the newest version, unless there is an outage.
  absl::Status Refresh(Teacher& teacher, TrainerRun& run);
  absl::Status WriteOwed(TrainerRun& run);
  absl::Status WriteNewest(Teacher& teacher, TrainerRun& run, bool with_constants);

  TrackedModel& model_;
  const TrackerOptions& options_;
  Capturer& capturer_;
  LongWait& long_wait_;
  const Notify notify_;
  std::vector<std::unique_ptr<Teacher>> teachers_;
  std::vector<Teacher*> owed_;
  bool has_told_of_outage_ = false;
  bool has_told_of_page_lock_ = false;
};

}  // namespace ema

#endif  // EMA_CLIENT_CPP_TRACKER_TEACHING_H_
