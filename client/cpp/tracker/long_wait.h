// Tells a trainer, once, why its steps wait for the daemon and what to change.

#ifndef EMA_CLIENT_CPP_TRACKER_LONG_WAIT_H_
#define EMA_CLIENT_CPP_TRACKER_LONG_WAIT_H_

#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "absl/functional/function_ref.h"
#include "client/cpp/capture/tracked_model.h"
#include "client/cpp/connection/patience.h"
#include "common/base/stopwatch.h"
#include "ema/tracker.h"

namespace ema {

// It speaks when the waits have come to two seconds, in one or in many, unless they are a small
// share of the trainer's time. For one thread.
class LongWait {
 public:
  enum class For : uint8_t { kSlot, kLoan, kTeacher };

  // `model` and `options` outlive it.
  LongWait(const TrackedModel& model, const TrackerOptions& options, Notify notify)
      : model_(model), options_(options), notify_(std::move(notify)) {}

  // A tracker that teaches is not advised to skip steps.
  void set_teaches(bool teaches) { teaches_ = teaches; }

  // Gives `wait` a patience that has no timeout, since the sender has one.
  absl::Status Time(For what, absl::FunctionRef<absl::Status(const Patience&)> wait);

 private:
  void TellIfLong(For what, double this_wait);
  // Empty if the trainer has only been waiting for its own GPU.
  std::string Explain(For what, double this_wait);

  const TrackedModel& model_;
  const TrackerOptions& options_;
  const Notify notify_;
  double waited_ = 0;
  Stopwatch since_first_;
  std::optional<double> last_stall_seconds_;
  bool has_told_ = false;
  bool teaches_ = false;
};

}  // namespace ema

#endif  // EMA_CLIENT_CPP_TRACKER_LONG_WAIT_H_
