#include "common/tensor/strided.h"

#include <gtest/gtest.h>

#include <limits>
#include <random>
#include <vector>

namespace ema {
namespace {

using Sizes = std::vector<int64_t>;

TEST(Strided, GathersAnyRangeOfAnyViewInLogicalOrder) {
  std::mt19937 random(1);
  const auto below = [&](int64_t limit) { return static_cast<int64_t>(random() % limit); };
  for (int trial = 0; trial < 2000; ++trial) {
    const int64_t size = Sizes{1, 2, 3, 4, 8, 16}[below(6)];
    Sizes shape(1 + below(4));
    Sizes strides(shape.size());
    int64_t elements = 1;
    for (size_t axis = shape.size(); axis-- > 0;) {
      shape[axis] = 1 + below(4);
      strides[axis] = below(2) == 0 ? elements : below(9);
      elements *= shape[axis];
    }
    StridedView view{nullptr, size, shape, strides};
    std::vector<std::byte> memory(*StridedExtent(view));
    for (std::byte& byte : memory) byte = static_cast<std::byte>(random());
    view.data = memory.data();

    const int64_t first = below(elements);
    const int64_t count = 1 + below(elements - first);
    std::vector<std::byte> expected;
    for (int64_t element = first; element < first + count; ++element) {
      int64_t offset = 0;
      int64_t rest = element;
      for (size_t axis = shape.size(); axis-- > 0; rest /= shape[axis]) {
        offset += rest % shape[axis] * strides[axis];
      }
      for (int64_t i = 0; i < size; ++i) expected.push_back(memory.at(offset * size + i));
    }
    std::vector<std::byte> gathered(expected.size());
    Gather(view, first, count, gathered.data());
    ASSERT_EQ(gathered, expected) << "trial " << trial;
  }
}

TEST(Strided, HasNoExtentWhenAStrideIsNegativeOrOverflows) {
  const Sizes shape = {3, 3};
  constexpr int64_t kHuge = std::numeric_limits<int64_t>::max() / 2;
  EXPECT_EQ(StridedExtent({nullptr, 4, shape, Sizes{1, 3}}), 36);
  EXPECT_FALSE(StridedExtent({nullptr, 4, shape, Sizes{-1, 3}}));
  EXPECT_FALSE(StridedExtent({nullptr, 4, shape, Sizes{kHuge, kHuge}}));
  EXPECT_FALSE(StridedExtent({nullptr, 4, shape, Sizes{kHuge / 2, 1}}));
}

}  // namespace
}  // namespace ema
