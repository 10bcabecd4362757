#include "common/tensor/shards.h"

#include <algorithm>
#include <cstring>
#include <random>

#include "gmock/gmock.h"
#include "tests/support/cpp/expect_status.h"

namespace ema {
namespace {

using Shape = std::vector<int64_t>;

TensorSpec Box(const Shape& whole, const Shape& start, const Shape& shape, bool flat = false) {
  return {.name = "w",
          .dtype = Dtype::kInt32,
          .shape = shape,
          .rule = Rule::kCopy,
          .part = Part{whole, start, flat}};
}

TensorSpec AnyPart(const Shape& whole, std::mt19937& random) {
  const bool flat = random() % 3 == 0;
  Shape start;
  Shape shape;
  for (const int64_t size : flat ? Shape{TensorSpec{.shape = whole}.elements()} : whole) {
    const bool all = random() % 2 == 0;
    start.push_back(all ? 0 : static_cast<int64_t>(random() % size));
    shape.push_back(all ? size : 1 + static_cast<int64_t>(random() % (size - start.back())));
  }
  return Box(whole, start, shape, flat);
}

// Each element holds its own position in the whole.
std::vector<int32_t> Values(const TensorSpec& tensor) {
  const auto& [whole, start, flat] = *tensor.part;
  std::vector<int32_t> values = {0};
  for (size_t axis = 0; axis < start.size(); ++axis) {
    for (const int32_t outer : std::exchange(values, {})) {
      for (int64_t i = 0; i < tensor.shape[axis]; ++i) {
        values.push_back(static_cast<int32_t>((flat ? 0 : outer * whole[axis]) + start[axis] + i));
      }
    }
  }
  return values;
}

TEST(Shards, AnyPartGetsJustItsOwnElementsOfAnyOtherWhereverTheStreamIsCut) {
  std::mt19937 random(6);
  for (int trial = 0; trial < 3000; ++trial) {
    Shape whole(random() % 5);
    for (int64_t& size : whole) size = 1 + static_cast<int64_t>(random() % 5);
    const TensorSpec from = AnyPart(whole, random);
    const TensorSpec to = AnyPart(whole, random);
    const std::vector<int32_t> source = Values(from);
    std::vector<int32_t> expected = Values(to);
    for (int32_t& value : expected) value = std::ranges::count(source, value) > 0 ? value : -1;

    std::vector<int32_t> found(expected.size(), -1);
    const auto copy = [&](int64_t offset, absl::string_view bytes) {
      EXPECT_TRUE(MayOverlap(from, to));
      std::memcpy(reinterpret_cast<char*>(found.data()) + offset, bytes.data(), bytes.size());
      return absl::OkStatus();
    };
    const absl::string_view bytes(reinterpret_cast<const char*>(source.data()), from.bytes());
    for (int64_t at = 0, count = 0; at < from.bytes(); at += count) {
      count = 1 + static_cast<int64_t>(random() % 50);
      ASSERT_TRUE(IsOk(ForEachOverlap(from, to, at, bytes.substr(at, count), copy)));
    }
    ASSERT_EQ(found, expected) << PartText(from) << " into " << PartText(to);
  }
}

std::string Verdict(const std::vector<TensorSpec>& parts) {
  std::vector<Manifest> shards;
  shards.reserve(parts.size());
  for (const TensorSpec& part : parts) shards.push_back({part});
  const auto tiled = Tile(shards);
  return tiled.ok() ? absl::StrCat(tiled->front().tiles.size(), " tiles")
                    : std::string(tiled.status().message());
}

TEST(Shards, PartsMustCoverEachElementOnceApartFromReplicas) {
  using testing::HasSubstr;
  const TensorSpec top = Box({5, 2}, {0, 0}, {3, 2});
  const TensorSpec bottom = Box({5, 2}, {3, 0}, {2, 2});
  EXPECT_EQ(Verdict({top, bottom, top, Box({5, 2}, {5, 0}, {0, 2})}), "2 tiles");
  EXPECT_THAT(Verdict({top, top}), HasSubstr("cover 6 of the 10 elements"));
  EXPECT_THAT(Verdict({top, Box({5, 2}, {2, 0}, {2, 2})}),
              HasSubstr("overlap: rank 0 has [3,2] at [0,0]"));
  EXPECT_THAT(Verdict({top, Box({6, 2}, {3, 0}, {3, 2})}), HasSubstr("is not on rank 1 what"));
  EXPECT_THAT(Verdict({top, Box({5, 2}, {6}, {4}, true)}), HasSubstr("at element [6]"));
  EXPECT_FALSE(ValidateManifest({Box({5, 2}, {4, 0}, {2, 2})}).ok());
  EXPECT_FALSE(ValidateManifest({Box({5, 2}, {9}, {2}, true)}).ok());
}

TEST(Shards, OnlyOneSpellingIsAShardsName) {
  EXPECT_EQ(ShardName::Parse("a[b][1/3]").model, "a[b]");
  for (const char* name :
       {"a[3/3]", "a[01/3]", "a[0/1]", "[0/2]", "a[0/2", "a[0/2]x", "a/[", "a[-1/2]", "a[0/"}) {
    EXPECT_EQ(ShardName::Parse(name).model, name);
  }
}

}  // namespace
}  // namespace ema
