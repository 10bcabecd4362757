// An update in place that another process can finish, wherever it was cut short.
//
// A track's buffer has one tile to spare. Each tile is written over the one that was read before
// it, so the track moves down by a tile in one update and up in the next, and a tile's source
// outlives its blend. docs/reference/protocol.md has the format, which one daemon leaves to the
// next.

#ifndef EMA_SERVER_COMPUTE_SLIDE_H_
#define EMA_SERVER_COMPUTE_SLIDE_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "common/os/thread_pool.h"
#include "server/compute/device.h"

namespace ema {

struct SlidingTrack {
  std::byte* buffer;
  int64_t to;  // Where in it the track begins afterwards.
  double rate;
};

// For tracks of one size on the host. `inputs` are always whole tensors, in the order of their
// offsets. Where their weights are not finite, the track keeps its values. Thread-safe.
class Slide {
 public:
  explicit Slide(int64_t track_bytes);

  // Under 5% more than the track or 13 KiB, and never over 4.3 MiB more.
  int64_t buffer_bytes() const;
  // A track begins at 0 or at a tile's length. This gives the other.
  int64_t Opposite(int64_t offset) const { return tile_bytes_ - offset; }

  // Leaves the track as it is. From here on, Complete works on the buffer.
  void Begin(const SlidingTrack& track) const;

  // Returns what BlendResult::squared_distance would. The rest is as for Device::Blend.
  std::vector<double> Run(std::span<const BlendInput> inputs, std::span<const SlidingTrack> tracks,
                          Dtype shadow, ThreadPool& pool,
                          const std::function<void()>& progress) const;

  // Writes the track to `out` as Run would have left it, and only reads `cut_short`, which may hold
  // anything.
  void Complete(std::span<const BlendInput> inputs, const SlidingTrack& cut_short, Dtype shadow,
                ThreadPool& pool, std::byte* out) const;

 private:
  class Stripe;

  int64_t track_bytes_;
  int64_t tile_bytes_;
  int64_t tiles_;
  int64_t stripes_;
};

}  // namespace ema

#endif  // EMA_SERVER_COMPUTE_SLIDE_H_
