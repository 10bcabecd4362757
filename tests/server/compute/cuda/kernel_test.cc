// The GPU kernels' arithmetic and indexing, run on the host over whole grids.

#include <gtest/gtest.h>
#include <sys/mman.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <random>
#include <vector>

#include "server/compute/cuda/work_table.h"
#include "server/compute/libtorch/libtorch.h"
#include "tests/support/cpp/expect_status.h"
#include "tests/support/cuda_double/host_grid.h"

namespace ema {
namespace {

using gpu_kernel::kTile;
using gpu_kernel::Track;
using Kind = BlendInput::Action;

constexpr std::array kFloats = {Dtype::kFloat32, Dtype::kFloat64, Dtype::kFloat16,
                                Dtype::kBFloat16};
constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <class T>
std::byte* BytesOf(std::vector<T>& values) {
  return reinterpret_cast<std::byte*>(values.data());
}

// LibTorch is the independent reader and writer of each format. In pieces, it starts no OpenMP
// threads, which the thread sanitizer cannot follow.
void Cast(const std::byte* from, Dtype from_dtype, std::byte* to, Dtype to_dtype, int64_t count) {
  for (int64_t first = 0; first < count; first += kLibTorchSerialElements) {
    EXPECT_TRUE(IsOk(LibTorchCast(from + first * DtypeSize(from_dtype), from_dtype,
                                  to + first * DtypeSize(to_dtype), to_dtype,
                                  std::min(kLibTorchSerialElements, count - first))));
  }
}

std::vector<std::byte> Encode(std::vector<double> values, Dtype dtype, int64_t skip = 0) {
  std::vector<std::byte> bytes((skip + values.size()) * DtypeSize(dtype));
  Cast(BytesOf(values), Dtype::kFloat64, bytes.data() + skip * DtypeSize(dtype), dtype,
       std::ssize(values));
  return bytes;
}

std::vector<double> Decode(const std::byte* data, Dtype dtype, int64_t count) {
  std::vector<double> values(count);
  Cast(data, dtype, BytesOf(values), Dtype::kFloat64, count);
  return values;
}

std::vector<double> RandomValues(int64_t count, std::mt19937& random) {
  std::vector<double> values(count);
  std::normal_distribution<double> normal;
  for (double& value : values) value = normal(random);
  return values;
}

BlendInput Input(const void* data, Dtype dtype, int64_t count, int64_t offset = 0,
                 Kind kind = Kind::kAverage) {
  return {{static_cast<const std::byte*>(data), DtypeSize(dtype)}, dtype, count, offset, kind};
}

struct Grid {
  void Run(gpu_kernel::HostKernel kernel, int64_t first = 0, int64_t end = -1) {
    sums.resize(tracks.size() * gpu_kernel::kSumParts);
    gpu_kernel::RunTiles(kernel,
                         {table.segments.data(), table.stretches.data(), table.axes.data(),
                          tracks.data(), static_cast<uint32_t>(tracks.size()), &fault, sums.data()},
                         first, end < 0 ? table.tiles : end);
  }

  void Update(Dtype shadow = Dtype::kFloat32) {
    Run(gpu_kernel::kScan);
    Run(shadow == Dtype::kFloat32 ? gpu_kernel::kBlendFloat : gpu_kernel::kBlendDouble);
  }

  std::vector<Track> tracks;
  WorkTable table;
  uint32_t fault = gpu_kernel::kNoFault;
  std::vector<double> sums;
};

// Address space, of which only the pages that are touched cost memory.
class Sparse {
 public:
  explicit Sparse(int64_t bytes)
      : bytes_(bytes),
        data_(mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                   MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)) {}
  Sparse(const Sparse&) = delete;
  ~Sparse() { munmap(data_, bytes_); }

  float* floats() const { return static_cast<float*>(data_); }
  std::byte* bytes() const { return static_cast<std::byte*>(data_); }

 private:
  int64_t bytes_;
  void* data_;
};

TEST(GpuKernel, EveryTileFindsItsSegment) {
  constexpr int64_t kStretch = gpu_kernel::kStretchTiles;
  std::mt19937 random(1);
  WorkTable table;
  std::vector<uint32_t> expected;
  for (uint32_t segment = 0; segment < 500; ++segment) {
    const std::array<int64_t, 6> sizes = {1, 2, kStretch - 1, kStretch, kStretch + 1, 3 * kStretch};
    const int64_t tiles = sizes[random() % sizes.size()];
    table.AddBlend(Input(nullptr, Dtype::kFloat32, tiles * kTile - segment), Dtype::kFloat32, 0);
    expected.insert(expected.end(), tiles, segment);
  }
  const gpu_kernel::Args args{table.segments.data(), table.stretches.data()};
  ASSERT_EQ(table.tiles, std::ssize(expected));
  for (int64_t tile = 0; tile < table.tiles; ++tile) {
    ASSERT_EQ(gpu_kernel::SegmentOf(args, tile), expected[tile]) << tile;
  }
}

// One launch covers every dtype, tail and alignment, and three tracks.
void CheckAgainstFloat64(Dtype shadow, double tolerance) {
  constexpr std::array kRates = {0.1, 1e-4, 1.0};
  constexpr int64_t kGuard = 16;
  std::mt19937 random(1);
  const int64_t size = DtypeSize(shadow);
  Grid grid;
  std::vector<std::vector<std::byte>> inputs;
  std::vector<double> weights;  // As the tracks lay them out, with NaN in the gaps.
  for (const Dtype dtype : kFloats) {
    for (const int64_t count : {int64_t{1}, int64_t{3}, int64_t{5}, int64_t{1023}, kTile - 1, kTile,
                                kTile + 1, 3 * kTile + 7}) {
      for (const int64_t skip : {0, 1, 2, 3}) {
        const std::byte* data =
            inputs.emplace_back(Encode(RandomValues(count, random), dtype, skip)).data() +
            skip * DtypeSize(dtype);
        grid.table.AddBlend(Input(data, dtype, count, std::ssize(weights) * size), shadow, 0);
        for (const double value : Decode(data, dtype, count)) weights.push_back(value);
        weights.resize((weights.size() / kGuard + 1) * kGuard + (skip == 3 ? 1 : 0), std::nan(""));
      }
    }
  }
  const std::vector<std::byte> start = Encode(RandomValues(std::ssize(weights), random), shadow);
  std::vector<std::vector<std::byte>> tracks(kRates.size(), start);
  for (size_t t = 0; t < kRates.size(); ++t) grid.tracks.push_back({tracks[t].data(), kRates[t]});

  grid.Update(shadow);

  ASSERT_EQ(grid.fault, gpu_kernel::kNoFault);
  const std::vector<double> old = Decode(start.data(), shadow, std::ssize(weights));
  for (size_t t = 0; t < kRates.size(); ++t) {
    const std::vector<double> now = Decode(tracks[t].data(), shadow, std::ssize(weights));
    double sum = 0;
    for (size_t i = 0; i < weights.size(); ++i) {
      if (std::isnan(weights[i])) {
        ASSERT_EQ(now[i], old[i]) << "a write outside a tensor, at " << i;
        continue;
      }
      ASSERT_NEAR(now[i], (1 - kRates[t]) * old[i] + kRates[t] * weights[i], tolerance) << i;
      sum += (weights[i] - old[i]) * (weights[i] - old[i]);
    }
    const double* parts = &grid.sums[t * gpu_kernel::kSumParts];
    EXPECT_NEAR(std::accumulate(parts, parts + gpu_kernel::kSumParts, 0.0) / sum, 1, 1e-6);
  }
}

TEST(GpuKernel, MatchesFloat64WithAFloatShadow) { CheckAgainstFloat64(Dtype::kFloat32, 5e-7); }
TEST(GpuKernel, MatchesFloat64WithADoubleShadow) { CheckAgainstFloat64(Dtype::kFloat64, 2e-15); }

TEST(GpuKernel, RateOneCopiesExactly) {
  std::vector<float> weights = {1e-8F, 3e38F};
  std::vector<float> shadow = {1e8F, -3e38F};
  Grid grid{{{BytesOf(shadow), 1}}};
  grid.table.AddBlend(Input(weights.data(), Dtype::kFloat32, 2), Dtype::kFloat32, 0);
  grid.Update();
  EXPECT_EQ(shadow, weights);
}

TEST(GpuKernel, BlendsValuesWhoseDifferenceOverflows) {
  const float weight = 3e38F;
  std::vector<float> shadow = {-3e38F};
  Grid grid{{{BytesOf(shadow), 0.25}}};
  grid.table.AddBlend(Input(&weight, Dtype::kFloat32, 1), Dtype::kFloat32, 0);
  grid.Update();
  EXPECT_FLOAT_EQ(shadow[0], -1.5e38F);
  EXPECT_NEAR(grid.sums[0] / 36e76, 1, 1e-6);
}

TEST(GpuKernel, OneBadValueAnywhereLeavesEveryTensorAsItWas) {
  constexpr int64_t kCount = 2 * kTile + 3;
  for (const Dtype dtype : kFloats) {
    for (const Kind kind : {Kind::kAverage, Kind::kCheckAndCopy}) {
      for (const int64_t at : {int64_t{0}, kTile - 1, kTile + 1025, kCount - 1}) {
        std::vector<double> values(kCount, 1);
        const std::vector<std::byte> good = Encode(values, dtype);
        values[at] = at % 2 == 0 ? std::nan("") : -kInfinity;
        const std::vector<std::byte> bad = Encode(values, dtype);
        std::vector<double> shadow(3 * kCount);
        Grid grid{{{BytesOf(shadow), 0.5}}};
        grid.table.AddBlend(Input(good.data(), dtype, kCount), Dtype::kFloat32, 7);
        grid.table.AddBlend(Input(bad.data(), dtype, kCount, 8 * kCount, kind), Dtype::kFloat32, 8);
        grid.table.AddBlend(Input(bad.data(), dtype, kCount, 16 * kCount), Dtype::kFloat32, 9);
        grid.Update();
        EXPECT_EQ(grid.table.tags.at(grid.fault), 8);
        EXPECT_EQ(shadow, std::vector<double>(3 * kCount));
      }
    }
  }
}

TEST(GpuKernel, ADoubleThatIsTooLargeIsAFaultOnlyForAFloatAverage) {
  const double weight = 1e300;
  const auto faults = [&](Dtype shadow_dtype, Kind kind) {
    std::vector<double> shadow(1);
    Grid grid{{{BytesOf(shadow), 0.5}}};
    grid.table.AddBlend(Input(&weight, Dtype::kFloat64, 1, 0, kind), shadow_dtype, 0);
    grid.Update(shadow_dtype);
    return grid.fault != gpu_kernel::kNoFault;
  };
  EXPECT_TRUE(faults(Dtype::kFloat32, Kind::kAverage));
  EXPECT_FALSE(faults(Dtype::kFloat64, Kind::kAverage));
  EXPECT_FALSE(faults(Dtype::kFloat32, Kind::kCheckAndCopy));
}

TEST(GpuKernel, ANanThatComesAfterTheScanStaysOutOfTheAverage) {
  for (const double rate : {0.5, 1.0}) {
    std::vector<float> weights = {4, 4};
    std::vector<float> shadow = {2, 4};
    Grid grid{{{BytesOf(shadow), rate}}};
    grid.table.AddBlend(Input(weights.data(), Dtype::kFloat32, 2), Dtype::kFloat32, 0);
    grid.Run(gpu_kernel::kScan);
    weights[0] = std::nanf("");
    grid.Run(gpu_kernel::kBlendFloat);
    EXPECT_EQ(shadow, (std::vector<float>{2, 4}));
  }
}

TEST(GpuKernel, ReadsRandomStridesAsTheHostDoes) {
  std::mt19937 random(2);
  for (int round = 0; round < 300; ++round) {
    std::vector<int64_t> shape(1 + random() % 4);
    std::vector<int64_t> strides;
    int64_t count = 1;
    for (int64_t& extent : shape) {
      extent = 1 + random() % 11;
      strides.push_back(random() % 40);
      count *= extent;
    }
    const bool complex = round % 3 == 0;
    const int64_t size = complex ? 8 : 1 + random() % 16;
    BlendInput input{{nullptr, size, shape, strides},
                     complex ? Dtype::kComplex64 : Dtype::kOpaque,
                     count,
                     0,
                     complex ? Kind::kAverage : Kind::kCopy};
    std::vector<std::byte> memory =
        Encode(RandomValues(*StridedExtent(input.weights) / 4 + 2, random), Dtype::kFloat32);
    input.weights.data = memory.data() + (complex ? 4 : random() % 4);
    std::vector<std::byte> expected(count * size);
    Gather(input.weights, 0, count, expected.data());

    std::vector<std::byte> track(count * size);
    Grid grid{{{track.data(), 1}}};
    grid.table.AddBlend(input, Dtype::kFloat32, 0);
    grid.Update();
    ASSERT_EQ(track, expected) << "round " << round;
  }
}

TEST(GpuKernel, ReachesOffsetsAndStridesPast32Bits) {
  constexpr int64_t kFar = (int64_t{1} << 32) + 16;
  constexpr int64_t kRow = kTile + 5;
  const Sparse weights(4 * (kFar + kRow));
  const Sparse shadow(4 * (kFar + 2 * kRow));
  std::iota(weights.floats(), weights.floats() + kRow, 1.0F);
  std::iota(weights.floats() + kFar, weights.floats() + kFar + kRow, 1.0F + kRow);
  const std::vector<int64_t> shape = {2, kRow};
  const std::vector<int64_t> strides = {kFar, 1};
  Grid grid{{{shadow.bytes(), 0.5}}};
  grid.table.AddBlend(
      {{weights.bytes(), 4, shape, strides}, Dtype::kFloat32, 2 * kRow, 4 * kFar, Kind::kAverage},
      Dtype::kFloat32, 0);
  grid.Update();
  for (int64_t i = 0; i < 2 * kRow; ++i) ASSERT_EQ(shadow.floats()[kFar + i], (i + 1) / 2.0) << i;
  EXPECT_EQ(shadow.floats()[16], 0);
}

// The whole grid would take 32 GiB, so these are the tiles where an index of 32 bits would wrap.
TEST(GpuKernel, IndexesATensorOfMoreThanFourBillionWeights) {
  constexpr int64_t kCount = (int64_t{1} << 32) + kTile + 3;
  const std::vector<int64_t> shape = {kCount, 1};
  const std::vector<int64_t> every_other = {2, 1};
  for (const int64_t step : {1, 2}) {
    const Sparse weights(4 * step * kCount);
    const Sparse shadow(4 * (kCount + 32));
    const float next = 6;
    Grid grid{{{shadow.bytes(), 0.5}}};
    BlendInput input = Input(weights.bytes(), Dtype::kFloat32, kCount);
    if (step == 2) input.weights = {weights.bytes(), 4, shape, every_other};
    grid.table.AddBlend(input, Dtype::kFloat32, 0);
    grid.table.AddBlend(Input(&next, Dtype::kFloat32, 1, 4 * (kCount + 13)), Dtype::kFloat32, 1);
    for (const int64_t middle : {int64_t{1} << 31, int64_t{1} << 32}) {
      const int64_t end = std::min(middle + 2 * kTile, kCount);
      for (int64_t i = middle - kTile; i < end; ++i) weights.floats()[step * i] = i % 1000;
      grid.Run(gpu_kernel::kBlendFloat, middle / kTile - 1, middle / kTile + 3);
      for (int64_t i = middle - kTile; i < end; ++i) ASSERT_EQ(shadow.floats()[i], i % 1000 / 2.0);
    }
    EXPECT_EQ(shadow.floats()[kCount], 0);
    EXPECT_EQ(shadow.floats()[kCount + 13], 3);
  }
}

// Every 16-bit pattern, and wider values on and beside each tie between two of those.
std::vector<std::byte> HardValues(Dtype dtype) {
  std::vector<uint16_t> patterns(1 << 16);
  std::iota(patterns.begin(), patterns.end(), 0);
  if (DtypeSize(dtype) == 2) return {BytesOf(patterns), BytesOf(patterns) + 2 * patterns.size()};
  std::vector<double> values = {65519.99, 65520, 1e-46, 1e39, 1 + 0x1p-30};
  for (const Dtype narrow : {Dtype::kFloat16, Dtype::kBFloat16}) {
    const std::vector<double> exact = Decode(BytesOf(patterns), narrow, 1 << 16);
    for (size_t i = 1; i < exact.size(); ++i) {
      const auto tie = static_cast<float>((exact[i - 1] + exact[i]) / 2);
      values.insert(values.end(),
                    {exact[i], tie, std::nextafter(tie, 0.0F), std::nextafter(tie, 2 * tie)});
    }
  }
  return Encode(values, dtype);
}

TEST(GpuKernel, CastsAsLibTorchDoes) {
  for (const Dtype from : kFloats) {
    const std::vector<std::byte> values = HardValues(from);
    const int64_t count = std::ssize(values) / DtypeSize(from);
    const std::vector<double> before = Decode(values.data(), from, count);
    for (const Dtype to : kFloats) {
      std::vector<std::byte> ours(count * DtypeSize(to));
      std::vector<std::byte> theirs(ours.size());
      Cast(values.data(), from, theirs.data(), to, count);
      Grid grid{{{ours.data()}}};
      grid.table.AddCast(values.data(), from, 0, to, count, 0);
      grid.Run(gpu_kernel::kConvert);

      const std::vector<double> got = Decode(ours.data(), to, count);
      const std::vector<double> wanted = Decode(theirs.data(), to, count);
      bool overflowed = false;
      for (int64_t i = 0; i < count; ++i) {
        overflowed |= std::isfinite(before[i]) && !std::isfinite(wanted[i]);
        ASSERT_TRUE(std::isnan(wanted[i])
                        ? std::isnan(got[i])
                        : std::bit_cast<uint64_t>(got[i]) == std::bit_cast<uint64_t>(wanted[i]))
            << before[i] << " to " << DtypeName(to) << " gave " << got[i];
      }
      EXPECT_EQ(grid.fault != gpu_kernel::kNoFault, overflowed);
    }
  }
}

}  // namespace
}  // namespace ema
