// Turns successive stats into rates.

#ifndef EMA_CLIENT_CLI_DISPLAY_RATES_H_
#define EMA_CLIENT_CLI_DISPLAY_RATES_H_

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/protocol/stats.h"

namespace ema {

// Each is missing until a run has been seen twice, and the last also while it takes no step.
struct Rates {
  std::optional<double> steps_per_second;
  // These two are of the trainer's stall, which is the part of its wait that costs.
  std::optional<double> wait_fraction;  // Of the trainer's time.
  std::optional<double> wait_seconds_per_step;
};

// Looks back some seconds, so that steps that are slower than the samples show a steady rate.
class RateMeter {
 public:
  // The rates of each of `models`, at the time `seconds`. It forgets any other model.
  std::vector<Rates> Measure(const std::vector<ModelStats>& models, double seconds);

 private:
  struct Sample {
    // Whether the difference from `before` is this trainer's work under this daemon.
    bool Continues(const Sample& before) const;

    double seconds;
    std::string run_id;
    int64_t since;
    int64_t step;
    int64_t applied;
    double wait_seconds;
  };

  std::map<std::string, std::deque<Sample>> history_;  // By name, the oldest first.
};

}  // namespace ema

#endif  // EMA_CLIENT_CLI_DISPLAY_RATES_H_
