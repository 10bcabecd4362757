#include "common/os/uncached_copy.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <vector>

namespace ema {
namespace {

TEST(UncachedCopy, WritesJustItsRangeAtEveryAlignment) {
  std::mt19937 random(1);
  std::vector<std::byte> in(5000);
  for (std::byte& byte : in) byte = static_cast<std::byte>(1 + random() % 255);
  for (const int64_t bytes : {0, 1, 63, 64, 65, 127, 128, 2048, 4801}) {
    for (int64_t to = 0; to < 64; ++to) {
      const std::byte* from = in.data() + random() % 64;
      std::vector<std::byte> expected(in.size());
      std::vector<std::byte> out(in.size());
      std::copy_n(from, bytes, expected.data() + to);
      CopyUncached(from, bytes, out.data() + to);
      FinishUncachedCopies();
      ASSERT_EQ(out, expected) << bytes << " bytes to offset " << to;
    }
  }
}

}  // namespace
}  // namespace ema
