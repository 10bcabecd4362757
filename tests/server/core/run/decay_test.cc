#include "server/core/run/decay.h"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <random>

#include "common/schedule/profile.h"

namespace ema {
namespace {

double DecayAt(const Curve& curve, int64_t step) {
  return 1 - Advance({curve}, {step - 1}, step, 0).rate();
}

std::vector<Curve> EveryCurve() {
  return {Constant{0.99999},
          Constant{0.99999, true},
          Constant{1, true},
          Ramp{0.99999},
          InversePower{0.99999, 2, 0.9, 0.3},
          HalfLife{.steps = 50'000},
          HalfLife{.steps = 50'000, .rampup = 0.4},
          HalfLife{.samples = 400'000, .rampup = 0.4},
          ExponentialWarmup{0.99999, 30},
          Cosine{0.9999, 100'000},
          Uniform{},
          PowerFunction{0.1}};
}

TEST(Decay, InversePowerReachesThePublishedDecays) {
  EXPECT_NEAR(DecayAt(InversePower{1}, 31'623), 0.999, 1e-7);
  EXPECT_NEAR(DecayAt(InversePower{1}, 1'000'000), 0.9999, 1e-8);
  EXPECT_NEAR(DecayAt(InversePower{1, 1, 0.75}, 10'000), 0.999, 1e-7);
  EXPECT_NEAR(DecayAt(InversePower{1, 1, 0.75}, 215'444), 0.9999, 1e-8);
}

TEST(Decay, PowerFunctionHasThePublishedExponents) {
  EXPECT_NEAR(PowerFunctionGamma(0.05), 16.97, 0.005);
  EXPECT_NEAR(PowerFunctionGamma(0.10), 6.94, 0.005);
  const double gamma = PowerFunctionGamma(0.3);
  EXPECT_NEAR(std::sqrt(gamma + 1) / ((gamma + 2) * std::sqrt(gamma + 3)), 0.3, 1e-12);
}

TEST(Decay, OfAGapIsTheProductOverItsSteps) {
  std::mt19937 random(5);
  for (const Curve& curve : EveryCurve()) {
    const Schedule schedule{curve, /*start=*/5};
    for (const int64_t gap : {2, 17, 1000, 70'000}) {
      const auto first = static_cast<int64_t>(gap > 1000 ? 70'000 : 6 + random() % 500);
      const TrackProgress before{first, 8 * first, 8 * schedule.start};
      TrackProgress progress = before;
      double log_product = 0;
      for (int64_t step = first + 1; step <= first + gap; ++step) {
        const DecayStep one = Advance(schedule, progress, step, 8 * step);
        log_product += one.log_decay;
        progress = one.progress;
      }
      EXPECT_NEAR(Advance(schedule, before, progress.step, progress.samples).log_decay, log_product,
                  1e-9 * std::abs(log_product))
          << ScheduleText(schedule) << " over " << gap;
    }
  }
}

TEST(Decay, OfTheLargestGapIsAValidRate) {
  constexpr int64_t kLast = std::numeric_limits<int64_t>::max();
  for (const Curve& curve : EveryCurve()) {
    const double rate = Advance({curve}, {10, 80}, kLast, kLast).rate();
    EXPECT_TRUE(rate > 0.9 && rate <= 1) << ScheduleText({curve}) << " gives " << rate;
  }
}

TEST(Decay, KeepsTheDigitsOfATinyRate) {
  EXPECT_NEAR(Advance({Uniform{}}, {999'999'999'999}, 1'000'000'000'000, 0).rate(), 1e-12, 1e-26);
}

TEST(Decay, IsZeroForAnyUpdateThatCoversAStepUpToTheStart) {
  const Schedule schedule{Constant{0.5}, /*start=*/10};
  EXPECT_EQ(Advance(schedule, {9}, 10, 0).rate(), 1);
  EXPECT_EQ(Advance(schedule, {10}, 11, 0).rate(), 0.5);
  const DecayStep across = Advance(schedule, {8, 80}, 12, 120);
  EXPECT_EQ(across.rate(), 1);
  EXPECT_EQ(across.progress.samples_at_start, 100);
}

}  // namespace
}  // namespace ema
