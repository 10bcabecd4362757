#ifndef EMA_TESTS_SUPPORT_CPP_EVERY_TARGET_H_
#define EMA_TESTS_SUPPORT_CPP_EVERY_TARGET_H_

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <cstdint>
#include <string>

#include "server/compute/kernel.h"

namespace ema {

// Runs a test once for each instruction set that the kernel was built for and this CPU has.
class EveryTarget : public testing::TestWithParam<int64_t> {
 public:
  static auto Targets() { return testing::ValuesIn(hwy::SupportedAndGeneratedTargets()); }
  static std::string Name(const testing::TestParamInfo<int64_t>& info) {
    return hwy::TargetName(info.param);
  }

 protected:
  void SetUp() override {
    hwy::SetSupportedTargetsForTest(GetParam());
    ASSERT_STREQ(KernelTarget(), hwy::TargetName(GetParam()));
  }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
};

}  // namespace ema

#endif  // EMA_TESTS_SUPPORT_CPP_EVERY_TARGET_H_
