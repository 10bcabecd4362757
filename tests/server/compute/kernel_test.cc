// The kernel against float64 arithmetic, with the 16-bit formats decoded from their definitions.

#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>
#include <vector>

#include "tests/support/cpp/every_target.h"

namespace ema {
namespace {

constexpr std::array kFloats = {Dtype::kFloat32, Dtype::kFloat64, Dtype::kFloat16,
                                Dtype::kBFloat16};
constexpr std::array kShadows = {Dtype::kFloat32, Dtype::kFloat64};
constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Floats of any type, one element past an aligned address if `shifted`.
class Values {
 public:
  Values(Dtype dtype, int64_t count, bool shifted = false)
      : dtype_(dtype), memory_((count + 1) * DtypeSize(dtype) + 64, std::byte{0x3C}) {
    const size_t skip = -reinterpret_cast<uintptr_t>(memory_.data()) % 64;
    data_ = memory_.data() + skip + (shifted ? DtypeSize(dtype) : 0);
  }

  std::byte* At(int64_t index) const { return data_ + index * DtypeSize(dtype_); }

  template <class T>
  void SetRaw(int64_t index, T value) const {
    std::memcpy(At(index), &value, sizeof(value));
  }

  void Randomize(int64_t count, std::mt19937& random) const {
    for (int64_t i = 0; i < count; ++i) {
      const double value = std::normal_distribution<>()(random);
      const auto bits = static_cast<uint16_t>(0x3800 + random() % 0x800 + (value < 0 ? 0x8000 : 0));
      if (dtype_ == Dtype::kFloat64) SetRaw(i, value);
      if (dtype_ == Dtype::kFloat32) SetRaw(i, static_cast<float>(value));
      if (DtypeSize(dtype_) == 2) SetRaw(i, bits);
    }
  }

  double operator[](int64_t index) const {
    if (dtype_ == Dtype::kFloat64) return Raw<double>(index);
    if (dtype_ == Dtype::kFloat32) return Raw<float>(index);
    const int bits = Raw<uint16_t>(index);
    const int fraction_bits = dtype_ == Dtype::kFloat16 ? 10 : 7;
    const int top = 0x7FFF >> fraction_bits;
    const int exponent = (bits & 0x7FFF) >> fraction_bits;
    const int fraction = bits % (1 << fraction_bits);
    if (exponent == top) return fraction == 0 ? kInfinity : std::nan("");
    const double size = std::ldexp(fraction + (exponent == 0 ? 0 : 1 << fraction_bits),
                                   std::max(exponent, 1) - top / 2 - fraction_bits);
    return bits >= 0x8000 ? -size : size;
  }

 private:
  template <class T>
  T Raw(int64_t index) const {
    T value;
    std::memcpy(&value, At(index), sizeof(value));
    return value;
  }

  Dtype dtype_;
  std::vector<std::byte> memory_;
  std::byte* data_;
};

class Kernel : public EveryTarget {};
INSTANTIATE_TEST_SUITE_P(All, Kernel, EveryTarget::Targets(), EveryTarget::Name);

void CheckBlend(Dtype dtype, Dtype shadow, int64_t count, bool shifted, std::mt19937& random) {
  const double rate = std::uniform_real_distribution<>(0, 1)(random);
  const Values weights(dtype, count, shifted);
  const Values from(shadow, count, shifted);
  const Values to(shadow, count + 1, shifted);
  weights.Randomize(count, random);
  from.Randomize(count, random);
  const double beyond = to[count];
  const KernelResult result = RunKernel(
      {weights.At(0), dtype, from.At(0), to.At(0), shadow, count, rate, random() % 2 == 0});
  FlushKernelStores();

  const double epsilon = shadow == Dtype::kFloat32 ? 0x1p-22 : 0x1p-51;
  double squared_distance = 0;
  for (int64_t i = 0; i < count; ++i) {
    const double exact = (1 - rate) * from[i] + rate * weights[i];
    ASSERT_NEAR(to[i], exact, epsilon * (std::abs(from[i]) + std::abs(weights[i])));
    squared_distance += std::pow(weights[i] - exact, 2);
  }
  ASSERT_TRUE(result.finite);
  ASSERT_NEAR(result.squared_distance, squared_distance, 1e-4 * squared_distance + 1e-9);
  ASSERT_EQ(to[count], beyond);
}

TEST_P(Kernel, MatchesFloat64ForEveryTypeTailAndAlignment) {
  std::mt19937 random(3);
  for (const Dtype dtype : kFloats) {
    for (const Dtype shadow : kShadows) {
      for (int64_t count = 0; count < 70; ++count) {
        SCOPED_TRACE(testing::Message() << DtypeName(dtype) << DtypeName(shadow) << " " << count);
        ASSERT_NO_FATAL_FAILURE(CheckBlend(dtype, shadow, count, false, random));
        ASSERT_NO_FATAL_FAILURE(CheckBlend(dtype, shadow, count, true, random));
      }
      ASSERT_NO_FATAL_FAILURE(CheckBlend(dtype, shadow, 4099, false, random));
    }
  }
}

TEST_P(Kernel, WidensEverySixteenBitValueExactlyAndFlagsThoseNotFinite) {
  for (const Dtype dtype : {Dtype::kFloat16, Dtype::kBFloat16}) {
    for (const Dtype shadow : kShadows) {
      const Values weights(dtype, 1);
      const Values to(shadow, 1);
      for (int bits = 0; bits < 0x10000; ++bits) {
        weights.SetRaw(0, static_cast<uint16_t>(bits));
        const bool finite =
            RunKernel({weights.At(0), dtype, to.At(0), to.At(0), shadow, 1, 1}).finite;
        ASSERT_EQ(finite, std::isfinite(weights[0])) << DtypeName(dtype) << " " << bits;
        if (!finite) continue;
        ASSERT_EQ(to[0], weights[0]) << DtypeName(dtype) << " " << bits;
        ASSERT_EQ(std::signbit(to[0]), bits >= 0x8000);
      }
    }
  }
}

TEST_P(Kernel, FindsOneBadWeightAtAnyPositionAndRate) {
  constexpr int64_t kCount = 37;
  for (const Dtype dtype : kFloats) {
    for (const Dtype shadow : kShadows) {
      for (int64_t position = 0; position < 2 * kCount; ++position) {
        const Values weights(dtype, kCount);
        const Values from(shadow, kCount);
        const Values to(shadow, kCount);
        const bool nan = position >= kCount;
        const int64_t index = position % kCount;
        if (dtype == Dtype::kFloat64) weights.SetRaw(index, nan ? std::nan("") : -kInfinity);
        if (dtype == Dtype::kFloat32) weights.SetRaw(index, nan ? 0x7FC00000U : 0xFF800000U);
        if (dtype == Dtype::kFloat16) weights.SetRaw<uint16_t>(index, nan ? 0x7C01 : 0xFC00);
        if (dtype == Dtype::kBFloat16) weights.SetRaw<uint16_t>(index, nan ? 0x7F81 : 0xFF80);
        for (const double rate : {0.0, 0.25, 1.0}) {
          ASSERT_FALSE(
              RunKernel({weights.At(0), dtype, from.At(0), to.At(0), shadow, kCount, rate}).finite)
              << DtypeName(dtype) << " " << position << " " << rate;
        }
        ASSERT_FALSE(KernelAllFinite(weights.At(0), dtype, kCount));
        ASSERT_TRUE(KernelAllFinite(weights.At(0), dtype, index));
      }
    }
  }
}

TEST_P(Kernel, BlendsFiniteValuesWhoseDifferenceOverflows) {
  const Values weights(Dtype::kFloat32, 2);
  const Values from(Dtype::kFloat32, 2);
  const Values to(Dtype::kFloat32, 2);
  weights.SetRaw(0, 3e38F);
  from.SetRaw(0, -3e38F);
  const KernelResult result =
      RunKernel({weights.At(0), Dtype::kFloat32, from.At(0), to.At(0), Dtype::kFloat32, 2, 0.25});
  EXPECT_TRUE(result.finite);
  EXPECT_NEAR(to[0], -1.5e38, 1e32);
  EXPECT_EQ(to[1], from[1]);
  EXPECT_NEAR(std::sqrt(result.squared_distance), 4.5e38, 1e33);
}

TEST_P(Kernel, RefusesADoubleThatIsTooLargeForAFloatShadow) {
  const Values weights(Dtype::kFloat64, 1);
  const Values from(Dtype::kFloat32, 1);
  const Values to(Dtype::kFloat32, 1);
  weights.SetRaw(0, 1e300);
  EXPECT_FALSE(
      RunKernel({weights.At(0), Dtype::kFloat64, from.At(0), to.At(0), Dtype::kFloat32, 1, 0.5})
          .finite);
}

TEST_P(Kernel, CopiesExactlyAtDecayZeroWhereABlendWouldRound) {
  const Values weights(Dtype::kFloat32, 1);
  const Values from(Dtype::kFloat32, 1);
  const Values to(Dtype::kFloat32, 1);
  weights.SetRaw(0, 1e-3F);
  from.SetRaw(0, 1e8F);
  RunKernel({weights.At(0), Dtype::kFloat32, from.At(0), to.At(0), Dtype::kFloat32, 1, 1});
  EXPECT_EQ(to[0], weights[0]);
}

#ifdef __x86_64__
TEST_P(Kernel, BlendsDenormalsAsZeroButCopiesThemAndLeavesTheThreadsModeAlone) {
  const Values tiny(Dtype::kFloat32, 1);
  const Values to(Dtype::kFloat32, 1);
  tiny.SetRaw(0, 0x1p-130F);
  RunKernel({tiny.At(0), Dtype::kFloat32, tiny.At(0), to.At(0), Dtype::kFloat32, 1, 0.5});
  EXPECT_EQ(to[0], 0);
  const volatile float half = 0.5F;
  EXPECT_EQ(static_cast<double>(0x1p-130F * half), 0x1p-131);
  RunKernel({tiny.At(0), Dtype::kFloat32, tiny.At(0), to.At(0), Dtype::kFloat32, 1, 1});
  EXPECT_EQ(to[0], 0x1p-130);
}
#endif

TEST_P(Kernel, GivesTheSameBitsWhereverARangeIsCut) {
  constexpr int64_t kCount = 100;
  constexpr Dtype kType = Dtype::kFloat32;
  std::mt19937 random(4);
  const Values weights(kType, kCount);
  const Values from(kType, kCount);
  const Values whole(kType, kCount);
  weights.Randomize(kCount, random);
  from.Randomize(kCount, random);
  RunKernel({weights.At(0), kType, from.At(0), whole.At(0), kType, kCount, 0.3});
  for (int64_t cut = 0; cut < kCount; ++cut) {
    const Values parts(kType, kCount);
    RunKernel({weights.At(0), kType, from.At(0), parts.At(0), kType, cut, 0.3});
    RunKernel({weights.At(cut), kType, from.At(cut), parts.At(cut), kType, kCount - cut, 0.3});
    ASSERT_EQ(std::memcmp(whole.At(0), parts.At(0), kCount * sizeof(float)), 0) << cut;
  }
}

}  // namespace
}  // namespace ema
