#include "server/compute/slide.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>

#include "server/compute/kernel.h"

namespace ema {
namespace {

// All of these are part of the format. A tile is still in the second-level cache when it is written
// over, so it costs no second read of the memory.
constexpr int64_t kSmallestTile = int64_t{4} << 10;
constexpr int64_t kLargestTile = int64_t{128} << 10;
constexpr int64_t kLeastTilesInStripe = 64;
constexpr int64_t kMostStripes = 32;
constexpr int64_t kCountBytes = 64;  // A cache line each.

// One tile of one track.
struct Tile {
  int64_t begin;  // In the track's bytes.
  int64_t end;
  const std::byte* from;
  std::byte* to;
};

// Blends tiles on one thread.
class Blender {
 public:
  Blender(std::span<const BlendInput> inputs, Dtype shadow) : inputs_(inputs), shadow_(shadow) {}

  // Returns the squared distance.
  double Blend(const Tile& tile, double rate) {
    double squared_distance = 0;
    auto input = std::ranges::partition_point(
        inputs_, [&](const BlendInput& one) { return EndOf(one) <= tile.begin; });
    for (; input != inputs_.end() && input->offset < tile.end; ++input) {
      const int64_t begin = std::max(input->offset, tile.begin);
      const Tile part{begin, std::min(EndOf(*input), tile.end), tile.from + (begin - tile.begin),
                      tile.to + (begin - tile.begin)};
      if (part.begin == part.end) continue;
      const KernelResult result = BlendPart(*input, part, rate);
      if (result.finite) {
        squared_distance += result.squared_distance;
      } else {
        std::memcpy(part.to, part.from, part.end - part.begin);
      }
    }
    return squared_distance;
  }

 private:
  int64_t EndOf(const BlendInput& input) const {
    return input.offset + input.elements * input.StoredSize(shadow_);
  }

  KernelResult BlendPart(const BlendInput& input, const Tile& part, double rate) {
    // Only an element that is copied as opaque bytes can lie across two tiles.
    const int64_t size = input.StoredSize(shadow_);
    const int64_t first = (part.begin - input.offset) / size;
    const int64_t count = (part.end - input.offset + size - 1) / size - first;
    const std::byte* weights = input.weights.data + first * input.weights.element_size;
    if (!input.weights.strides.empty()) {
      gathered_.resize(std::max<size_t>(gathered_.size(), count * input.weights.element_size));
      Gather(input.weights, first, count, gathered_.data());
      weights = gathered_.data();
    }
    const Dtype scalar = ScalarDtype(input.dtype);
    if (input.action == BlendInput::Action::kAverage) {
      return RunKernel(
          {weights, scalar, part.from, part.to, shadow_, Scalars(input.dtype, count), rate});
    }
    std::memcpy(part.to, weights + (part.begin - input.offset) % size, part.end - part.begin);
    return {input.action == BlendInput::Action::kCopy ||
                KernelAllFinite(part.to, scalar, Scalars(input.dtype, count)),
            0};
  }

  const std::span<const BlendInput> inputs_;
  const Dtype shadow_;
  std::vector<std::byte> gathered_;
};

}  // namespace

// One thread's share of one track. The source of the tile that it blends last is where its
// neighbour writes first, so that is saved beforehand.
class Slide::Stripe {
 public:
  Stripe(const Slide& slide, const SlidingTrack& track, int64_t index)
      : slide_(slide),
        track_(track),
        first_(slide.tiles_ * index / slide.stripes_),
        tiles_(slide.tiles_ * (index + 1) / slide.stripes_ - first_),
        saved_(track.buffer + (slide.tiles_ + 1 + index) * slide.tile_bytes_),
        count_(track.buffer + (slide.tiles_ + 1 + slide.stripes_) * slide.tile_bytes_ +
               index * kCountBytes) {}

  int64_t tiles() const { return tiles_; }

  // In the order of their blending.
  Tile operator[](int64_t turn) const {
    Tile tile = Unsaved(turn);
    if (turn == tiles_ - 1) tile.from = saved_;
    return tile;
  }

  void Begin() const {
    const Tile last = Unsaved(tiles_ - 1);
    std::memcpy(saved_, last.from, last.end - last.begin);
    set_finished(0);
  }

  int64_t finished() const { return Count().load(std::memory_order_acquire); }

  // After the tile's own stores, and before the next one's, which destroy its source.
  void set_finished(int64_t tiles) const {
    Count().store(tiles, std::memory_order_release);
    std::atomic_signal_fence(std::memory_order_seq_cst);
  }

 private:
  Tile Unsaved(int64_t turn) const {
    const int64_t begin =
        (first_ + (track_.to == 0 ? turn : tiles_ - 1 - turn)) * slide_.tile_bytes_;
    return {begin, std::min(begin + slide_.tile_bytes_, slide_.track_bytes_),
            track_.buffer + slide_.Opposite(track_.to) + begin, track_.buffer + track_.to + begin};
  }

  std::atomic_ref<int64_t> Count() const {
    return std::atomic_ref(*reinterpret_cast<int64_t*>(count_));
  }

  const Slide& slide_;
  const SlidingTrack& track_;
  const int64_t first_;
  const int64_t tiles_;
  std::byte* const saved_;
  std::byte* const count_;
};

Slide::Slide(int64_t track_bytes)
    : track_bytes_(track_bytes),
      tile_bytes_(std::clamp(
          static_cast<int64_t>(std::bit_floor<uint64_t>(track_bytes / kLeastTilesInStripe)),
          kSmallestTile, kLargestTile)),
      tiles_(std::max<int64_t>((track_bytes + tile_bytes_ - 1) / tile_bytes_, 1)),
      stripes_(
          std::clamp<int64_t>(track_bytes / tile_bytes_ / kLeastTilesInStripe, 1, kMostStripes)) {}

int64_t Slide::buffer_bytes() const {
  return (tiles_ + 1 + stripes_) * tile_bytes_ + stripes_ * kCountBytes;
}

void Slide::Begin(const SlidingTrack& track) const {
  for (int64_t index = 0; index < stripes_; ++index) Stripe(*this, track, index).Begin();
}

std::vector<double> Slide::Run(std::span<const BlendInput> inputs,
                               std::span<const SlidingTrack> tracks, Dtype shadow, ThreadPool& pool,
                               const std::function<void()>& progress) const {
  // One sum a stripe, added up in order, so that the total does not depend on the threads.
  std::vector<std::vector<double>> sums(stripes_);
  pool.ParallelFor(tracks.empty() ? 0 : stripes_, [&](size_t index) {
    Blender blender(inputs, shadow);
    std::vector<Stripe> stripes;
    for (const SlidingTrack& track : tracks) {
      stripes.emplace_back(*this, track, static_cast<int64_t>(index));
    }
    sums[index].resize(tracks.size());
    for (int64_t turn = 0; turn < stripes.front().tiles(); ++turn) {
      // Tracks that move the same way find the tile's weights in the cache.
      for (size_t i = 0; i < tracks.size(); ++i) {
        sums[index][i] += blender.Blend(stripes[i][turn], tracks[i].rate);
        stripes[i].set_finished(turn + 1);
      }
      if (progress && turn % kLeastTilesInStripe == 0) progress();
    }
  });
  std::vector<double> total(tracks.size());
  for (const std::vector<double>& own : sums) {
    for (size_t i = 0; i < own.size(); ++i) total[i] += own[i];
  }
  return total;
}

void Slide::Complete(std::span<const BlendInput> inputs, const SlidingTrack& cut_short,
                     Dtype shadow, ThreadPool& pool, std::byte* out) const {
  pool.ParallelFor(stripes_, [&](size_t index) {
    Blender blender(inputs, shadow);
    const Stripe stripe(*this, cut_short, static_cast<int64_t>(index));
    const int64_t finished = stripe.finished();
    for (int64_t turn = 0; turn < stripe.tiles(); ++turn) {
      const Tile tile = stripe[turn];
      if (turn < finished) {
        std::memcpy(out + tile.begin, tile.to, tile.end - tile.begin);
      } else {
        blender.Blend({tile.begin, tile.end, tile.from, out + tile.begin}, cut_short.rate);
      }
    }
  });
}

}  // namespace ema
