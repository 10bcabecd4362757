#include "common/protocol/delta.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <random>

#include "common/tensor/tensor.h"
#include "tests/support/cpp/expect_status.h"

namespace ema {
namespace {

// A trainer's weights, and a delta base that sees nothing but patches.
class Link {
 public:
  void Add(int64_t element_size, int64_t elements) {
    sizes_.push_back(element_size);
    for (std::byte& byte : tensors_.emplace_back(element_size * elements)) {
      byte = static_cast<std::byte>(random_());
    }
  }

  // Changes one byte of each element, in runs of up to `longest`, with this chance for each run.
  void Change(double chance, int64_t longest = 1) {
    std::bernoulli_distribution changes(chance);
    for (size_t t = 0; t < tensors_.size(); ++t) {
      for (int64_t at = 0, left = 0; at < std::ssize(tensors_[t]); at += sizes_[t], --left) {
        if (left <= 0 && changes(random_)) left = 1 + static_cast<int64_t>(random_() % longest);
        if (left > 0) tensors_[t][at + random_() % sizes_[t]] ^= std::byte{0x10};
      }
    }
  }

  // Returns the patches' bytes as a share of the weights'.
  double Send(bool whole = false) {
    std::vector<StreamedTensor> streamed;
    std::vector<std::byte> expected;
    for (size_t t = 0; t < tensors_.size(); ++t) {
      streamed.push_back({{tensors_[t].data(), sizes_[t]}, std::ssize(tensors_[t]) / sizes_[t]});
      while (expected.size() % std::gcd(sizes_[t], 8) != 0) expected.emplace_back();
      expected.insert(expected.end(), tensors_[t].begin(), tensors_[t].end());
    }
    if (!encoder_.Absorb(streamed) || whole) delta_base_.assign(expected.size(), std::byte{0});
    double bytes = 0;
    for (const Patch& patch : whole ? encoder_.Whole() : encoder_.Changes()) {
      EXPECT_TRUE(IsOk(ValidatePatch(patch, delta_base_.size())));
      EXPECT_LT(std::ssize(patch.data), 2 * kMessageBytes);
      ApplyPatch(patch, delta_base_.data());
      bytes += static_cast<double>(patch.data.size());
    }
    EXPECT_TRUE(delta_base_ == expected);
    EXPECT_EQ(Checksum(delta_base_), Checksum(encoder_.flat()));
    return bytes / static_cast<double>(std::max<size_t>(expected.size(), 1));
  }

 private:
  std::mt19937 random_{6};
  std::vector<int64_t> sizes_;
  std::vector<std::vector<std::byte>> tensors_;
  DeltaEncoder encoder_;
  std::vector<std::byte> delta_base_;
};

TEST(Delta, TheDeltaBaseHasTheWeightsAfterAnyChangesAndNoDeltaIsLargerThanThey) {
  for (unsigned seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    Link link;
    for (int i = 0; i < 12; ++i) {
      const int64_t size = std::array{1, 2, 2, 3, 4, 4, 8, 16}[random() % 8];
      link.Add(size, static_cast<int64_t>(random() % std::array{2, 9, 300, 40'000}[random() % 4]));
    }
    for (int step = 0; step < 8; ++step) {
      EXPECT_LE(link.Send(step == 5), 1);
      link.Change(std::array{0.0, 1e-4, 0.01, 0.3, 0.7, 1.0}[random() % 6],
                  1 + random() % 200 * (seed % 2));
    }
  }
}

TEST(Delta, ItsSizeFollowsWhatHasChanged) {
  Link link;
  link.Add(2, 3'000'000);
  link.Send();
  EXPECT_EQ(link.Send(), 0);
  link.Change(0.01);
  EXPECT_LT(link.Send(), 0.02);
  link.Change(0.4);
  EXPECT_LT(link.Send(), 0.6);
  link.Change(1);
  EXPECT_EQ(link.Send(), 1);
}

TEST(Delta, APatchThatIsCutShortOrReachesPastTheEndIsRefused) {
  using std::string_literals::operator""s;
  const std::string huge = "\xfe\xff\xff\xff\xff\xff\xff\xff\x7f";
  EXPECT_TRUE(IsOk(ValidatePatch({12, 2, "\x02xy"}, 16)));
  for (const auto& [offset, unit, data] :
       std::vector<std::tuple<uint64_t, uint32_t, std::string>>{{17, 0, ""},
                                                                {14, 0, "xyz"},
                                                                {UINT64_MAX, 0, "xy"},
                                                                {0, 3, ""},
                                                                {0, 16, ""},
                                                                {12, 2, "\x04xy"},
                                                                {0, 2, "\0x"s},
                                                                {0, 2, "\x01"},
                                                                {0, 2, "\x80"},
                                                                {0, 8, huge + "12345678"},
                                                                {0, 8, "\x01" + huge}}) {
    EXPECT_FALSE(ValidatePatch({offset, unit, data}, 16).ok()) << offset << " " << unit;
  }
}

}  // namespace
}  // namespace ema
