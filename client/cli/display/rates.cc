#include "client/cli/display/rates.h"

#include <utility>

namespace ema {
namespace {

constexpr double kWindowSeconds = 10;

}  // namespace

bool RateMeter::Sample::Continues(const Sample& before) const {
  // A run that was restored leaps to its trainer's step and wait when that comes back.
  const bool is_back = before.applied == 0 && before.step > 0 && step != before.step;
  return run_id == before.run_id && since == before.since && step >= before.step &&
         applied >= before.applied && wait_seconds >= before.wait_seconds && !is_back;
}

std::vector<Rates> RateMeter::Measure(const std::vector<ModelStats>& models, double seconds) {
  auto earlier = std::exchange(history_, {});
  std::vector<Rates> all;
  for (const ModelStats& model : models) {
    const Sample now{seconds,       model.run_id,
                     model.since,   model.answered_step,
                     model.applied, model.trainer_stall_seconds};
    std::deque<Sample>& samples = history_[model.name] = std::move(earlier[model.name]);
    if (!samples.empty() && !now.Continues(samples.back())) samples.clear();
    while (samples.size() > 1 && seconds - samples[1].seconds >= kWindowSeconds) {
      samples.pop_front();
    }
    Rates& rates = all.emplace_back();
    if (!samples.empty() && model.state == RunState::kRunning) {
      const Sample& first = samples.front();
      const auto steps = static_cast<double>(now.step - first.step);
      const double wait = now.wait_seconds - first.wait_seconds;
      rates.steps_per_second = steps / (seconds - first.seconds);
      rates.wait_fraction = wait / (seconds - first.seconds);
      if (steps > 0) rates.wait_seconds_per_step = wait / steps;
    }
    samples.push_back(now);
  }
  return all;
}

}  // namespace ema
