// The seam between the daemon's logic and the place where shadows live. The core never touches a
// shadow's bytes itself: it passes addresses to the device that they belong to.

#ifndef EMA_SERVER_COMPUTE_DEVICE_H_
#define EMA_SERVER_COMPUTE_DEVICE_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "common/os/memfd.h"
#include "common/tensor/dtype.h"
#include "common/tensor/strided.h"
#include "server/compute/quota.h"

namespace ema {

class Cache;

// A block of a device's memory. Thread-safe.
class Buffer {
 public:
  virtual ~Buffer() = default;

  virtual std::byte* data() const = 0;
  virtual int64_t size() const = 0;

  // Pays the cost of first use now. The buffer may be in use meanwhile.
  virtual void Prefault() = 0;
  // The part of that which is cheaper than leaving it to the writers.
  virtual void TakeHugePages() {}

  // A descriptor through which another process can read host memory, and cannot write it.
  virtual absl::StatusOr<Fd> Open() const = 0;
  // The same for a reader, whom IsShared counts. `claim` is kept for as long as that reader can see
  // the buffer.
  virtual absl::StatusOr<Fd> Share(Claim claim = nullptr) const = 0;

  // Whether any process can still see the buffer through a descriptor from Share.
  virtual bool IsShared() const = 0;

  // Whether it is a file on the disk, which can only be read here, and which no seal guards.
  virtual bool IsFile() const { return false; }
};

// A tensor, or a part of one, and what an update does with it.
struct BlendInput {
  enum class Action : uint8_t { kAverage, kCheckAndCopy, kCopy };

  // The bytes that each element takes in a track.
  int64_t StoredSize(Dtype shadow) const {
    return action == Action::kAverage ? DtypeSize(AverageDtype(dtype, shadow))
                                      : weights.element_size;
  }

  StridedView weights;
  Dtype dtype;
  int64_t elements;
  int64_t offset;  // Of its first element in each track's buffers, in bytes.
  Action action;
  bool on_gpu = false;  // Whether `weights` is memory that the device has imported.
};

// to = from + rate * (weights - from). At rate 1, `to` gets the weights exactly.
struct BlendTrack {
  const std::byte* from;
  std::byte* to;  // `from` itself, for an update in place. Otherwise it overlaps no `from`.
  double rate;
};

struct BlendResult {
  // An input that holds NaN or infinity, or a value too large for the shadow. If there is one,
  // the `to` buffers hold nothing of use. But a GPU scans before it writes, and changes nothing.
  std::optional<size_t> non_finite;
  // For each track, the sum of (weights - to)^2 over the averaged inputs.
  std::vector<double> squared_distance;
};

// A copy into host memory. Between two real float types it rounds to nearest. Bytes that only move
// are kUInt8 on both sides.
struct Conversion {
  const std::byte* from;
  Dtype from_dtype;
  std::byte* to;
  Dtype to_dtype;
  int64_t elements;
};

// Thread-safe. Every call has finished its work when it returns.
class Device {
 public:
  virtual ~Device() = default;

  virtual std::string name() const = 0;

  // RESOURCE_EXHAUSTED, with the bytes needed and free, unless `bytes` more would fit.
  virtual absl::Status CheckRoom(int64_t bytes) const = 0;
  virtual absl::StatusOr<std::unique_ptr<Buffer>> Allocate(int64_t bytes) = 0;
  // The same for a track. On the host, a Slide's room follows its bytes, and is not counted.
  virtual absl::StatusOr<std::unique_ptr<Buffer>> AllocateTrack(int64_t bytes) {
    return Allocate(bytes);
  }
  // Has `cache` free its idle buffers before anything is refused. A GPU keeps no spare ones.
  virtual void AddCache(const std::weak_ptr<Cache>& /*cache*/) {}

  // Reads each input and updates every track. Calls `progress`, if set, from any thread as the work
  // advances. After an error, either no track has changed or the device has failed for good.
  virtual absl::StatusOr<BlendResult> Blend(std::span<const BlendInput> inputs,
                                            std::span<const BlendTrack> tracks, Dtype shadow,
                                            const std::function<void()>& progress) = 0;

  // Stops at a conversion that makes a finite value infinite, and returns its position.
  virtual absl::StatusOr<std::optional<size_t>> CopyOut(std::span<const Conversion> copies) = 0;
};

}  // namespace ema

#endif  // EMA_SERVER_COMPUTE_DEVICE_H_
