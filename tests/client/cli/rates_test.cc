#include "client/cli/display/rates.h"

#include <gtest/gtest.h>

namespace ema {
namespace {

ModelStats At(int64_t step, double stall_seconds = 0) {
  return {.name = "net",
          .run_id = "run",
          .step = step,
          .applied = step,
          .trainer_wait_seconds = 3 * stall_seconds,
          .answered_step = step,
          .trainer_stall_seconds = stall_seconds};
}

TEST(RateMeter, ARateTakesTwoSamples) {
  RateMeter meter;
  EXPECT_FALSE(meter.Measure({At(100, 1)}, 0)[0].steps_per_second);
  const Rates rates = meter.Measure({At(108, 1.5)}, 2)[0];
  EXPECT_EQ(rates.steps_per_second, 4);
  EXPECT_EQ(rates.wait_fraction, 0.25);
  EXPECT_EQ(rates.wait_seconds_per_step, 0.0625);
}

TEST(RateMeter, ItLooksBackTenSeconds) {
  RateMeter meter;
  meter.Measure({At(0)}, 0);
  for (int second = 1; second < 10; ++second) meter.Measure({At(5)}, second);
  EXPECT_EQ(meter.Measure({At(5)}, 10)[0].steps_per_second, 0.5);
  const Rates stalled = meter.Measure({At(5)}, 11)[0];
  EXPECT_EQ(stalled.steps_per_second, 0);
  EXPECT_FALSE(stalled.wait_seconds_per_step);
}

TEST(RateMeter, ALeapToAnotherRunOrDaemonIsNoRate) {
  ModelStats replaced = At(5000);
  replaced.run_id = "another";
  ModelStats restored = At(100);
  restored.applied = 0;
  for (const auto& [before, after] :
       {std::pair(At(100), replaced), std::pair(At(100), At(90)), std::pair(At(100), restored),
        std::pair(restored, At(5000))}) {
    RateMeter meter;
    meter.Measure({before}, 0);
    EXPECT_FALSE(meter.Measure({after}, 1)[0].steps_per_second) << after.step;
  }
}

}  // namespace
}  // namespace ema
