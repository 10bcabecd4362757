#include "common/base/reason.h"

#include <gtest/gtest.h>

#include "common/base/status.h"

namespace ema {
namespace {

TEST(Reason, SurvivesEveryWayOfRewordingAnError) {
  const absl::Status cause = Because(kNoProgress, absl::DeadlineExceededError("late"));
  const absl::Status said =
      AboutModel(WithContext(Reworded(cause, absl::StatusCode::kUnavailable, "gone"), "push"), "m");
  EXPECT_EQ(said.message(), "model \"m\": push: gone");
  EXPECT_TRUE(absl::IsUnavailable(said));
  EXPECT_TRUE(Has(said, kNoProgress));
  EXPECT_TRUE(Has(said, kAboutModel));
  EXPECT_FALSE(Has(said, kReadOnly));
  EXPECT_EQ(ReasonsText(Because(kAboutModel, said)), "no-progress,about-model");
}

TEST(Reason, IsNotReadFromWhatAUserNamed) {
  const absl::Status status = AboutModel(absl::UnavailableError("x"), "no progress in no-progress");
  EXPECT_FALSE(Has(status, kNoProgress));
  EXPECT_TRUE(Because(kNoProgress, absl::OkStatus()).ok());
}

}  // namespace
}  // namespace ema
