#include "common/base/units.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <map>
#include <string>

#include "common/base/status.h"
#include "tests/support/cpp/expect_status.h"

namespace ema {
namespace {

constexpr absl::StatusCode kInvalid = absl::StatusCode::kInvalidArgument;

TEST(Units, ASizeIsBinaryUnlessItsUnitIsDecimal) {
  const std::map<std::string, int64_t> sizes = {
      {"4096", 4096},         {"010", 10},
      {"8e9", 8'000'000'000}, {"12B", 12},
      {"2k", 2048},           {"2kB", 2000},
      {"1.5MiB", 3 << 19},    {"512m", 1 << 29},
      {"500MB", 500'000'000}, {"8G", 8LL << 30},
      {"8g", 8LL << 30},      {"8Gi", 8LL << 30},
      {" 8 GiB ", 8LL << 30}, {"8gb", 8'000'000'000},
      {"2T", 2LL << 40},      {"1.5TB", 1'500'000'000'000}};
  for (const auto& [text, bytes] : sizes) EXPECT_EQ(ParseBytes(text).value_or(-1), bytes) << text;
}

TEST(Units, WhatIsNoSizeIsRefusedAndQuoted) {
  for (const char* text : {"", "0", "-1", "0.5", "GiB", "8X", "8GiB2", "1,5G", "1.2.3", "inf",
                           "80%", "9999999999TiB"}) {
    EXPECT_TRUE(Fails(ParseBytes(text), kInvalid, Quoted(text) + " is not a size")) << text;
  }
}

TEST(Units, OnlyASmallSizeWithNoUnitIsInDoubt) {
  EXPECT_THAT(DoubtAboutSize(" 8 "), testing::HasSubstr("means 8 bytes; write 8GiB"));
  EXPECT_NE(DoubtAboutSize("512000"), "");
  for (const char* text : {"8B", "8k", "1048576", "8e9", "", "much"}) {
    EXPECT_EQ(DoubtAboutSize(text), "") << text;
  }
}

TEST(Units, ATimeIsShownInTheLargestUnitThatItFillsTwice) {
  EXPECT_EQ(TimeText(1.5), "1 second");
  EXPECT_EQ(TimeText(119), "119 seconds");
  EXPECT_EQ(TimeText(120), "2 minutes");
  EXPECT_EQ(TimeText(86400), "24 hours");
  EXPECT_EQ(TimeText(3.5 * 86400), "3 days");
}

TEST(Units, ATimeIsSecondsOrASumOfParts) {
  const std::map<std::string, double> times = {
      {"0", 0},       {"0.5", 0.5},    {"250ms", 0.25},      {"30s", 30},
      {"5min", 300},  {"1h30m", 5400}, {"1h 30m", 5400},     {"2d", 172800},
      {"1w", 604800}, {"1H30M", 5400}, {"2 Hours\r\n", 7200}};
  for (const auto& [text, seconds] : times) {
    EXPECT_EQ(ParseSeconds(text).value_or(-1), seconds) << text;
  }
}

TEST(Units, WhatIsNoTimeIsRefusedAndQuoted) {
  for (const char* text : {"", "-1", "-1s", "nan", "s", "1h30", "5 months", "8GiB"}) {
    EXPECT_TRUE(Fails(ParseSeconds(text), kInvalid, Quoted(text) + " is not a time")) << text;
  }
}

}  // namespace
}  // namespace ema
