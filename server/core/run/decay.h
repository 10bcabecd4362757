// Evaluates schedules, in double precision.

#ifndef EMA_SERVER_CORE_RUN_DECAY_H_
#define EMA_SERVER_CORE_RUN_DECAY_H_

#include <cmath>
#include <cstdint>
#include <optional>

#include "common/schedule/schedule.h"

namespace ema {

// What one update does to a track.
struct DecayStep {
  double rate() const { return -std::expm1(log_decay); }  // 1 - decay.

  // The decay is the product over all the steps covered. Its logarithm keeps the digits near 1.
  double log_decay;
  TrackProgress progress;
};

// Takes a track from `last` to `step`, which is ahead of it. `samples` is the run's total there.
// The schedule and the override have been validated. The time taken is bounded, whatever the gap.
DecayStep Advance(const Schedule& schedule, const TrackProgress& last, int64_t step,
                  int64_t samples, std::optional<double> decay_override = std::nullopt);

// The decay per step that a schedule is set to reach, if it names one.
std::optional<double> NamedDecay(const Schedule& schedule);

}  // namespace ema

#endif  // EMA_SERVER_CORE_RUN_DECAY_H_
