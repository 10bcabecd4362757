// Assertions on absl::Status and absl::StatusOr.

#ifndef EMA_TESTS_SUPPORT_CPP_EXPECT_STATUS_H_
#define EMA_TESTS_SUPPORT_CPP_EXPECT_STATUS_H_

#include <gtest/gtest.h>

#include "absl/status/statusor.h"
#include "absl/strings/match.h"

namespace ema {

inline absl::Status StatusOf(const absl::Status& status) { return status; }

template <class T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

template <class Result>
testing::AssertionResult IsOk(const Result& result) {
  if (result.ok()) return testing::AssertionSuccess();
  return testing::AssertionFailure() << StatusOf(result);
}

// Whether it failed with `code` and a message that holds `words`.
template <class Result>
testing::AssertionResult Fails(const Result& result, absl::StatusCode code,
                               absl::string_view words) {
  const absl::Status status = StatusOf(result);
  if (status.code() == code && absl::StrContains(status.message(), words)) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << status;
}

}  // namespace ema

#endif  // EMA_TESTS_SUPPORT_CPP_EXPECT_STATUS_H_
