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

template <class Bits>
void ExpectToFindJustFullExponents(Bits exponent, uint64_t exponents) {
  const auto lowest = static_cast<Bits>(exponent & -exponent);
  const auto largest = static_cast<Bits>(~lowest);  // With its sign set.
  constexpr size_t kCount = 4500;
  for (const auto copy : {CopyFinite, CopyFiniteUncached}) {
    for (const size_t start : {0, 1, 7}) {
      std::vector<Bits> in(kCount - start, largest);
      std::vector<Bits> out(kCount);
      const auto copies = [&] {
        const bool finite =
            copy(reinterpret_cast<const std::byte*>(in.data()), std::ssize(in) * sizeof(Bits),
                 reinterpret_cast<std::byte*>(out.data() + start), exponents);
        FinishUncachedCopies();
        EXPECT_TRUE(std::equal(in.begin(), in.end(), out.data() + start));
        return finite;
      };
      EXPECT_TRUE(copies());
      for (size_t at = 0; at < in.size(); at += at < 70 || at + 170 > in.size() ? 1 : 97) {
        in[at] = at % 2 == 0 ? exponent : static_cast<Bits>(-1);
        ASSERT_FALSE(copies()) << at;
        in[at] = largest;
      }
    }
  }
}

TEST(CopyFinite, FindsNanAndInfinityAnywhereAndPassesTheLargestValues) {
  ExpectToFindJustFullExponents<uint16_t>(0x7C00, 0x7C007C007C007C00);
  ExpectToFindJustFullExponents<uint16_t>(0x7F80, 0x7F807F807F807F80);
  ExpectToFindJustFullExponents<uint32_t>(0x7F800000, 0x7F8000007F800000);
}

}  // namespace
}  // namespace ema
