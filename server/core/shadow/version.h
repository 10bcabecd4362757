// A model's tracks after one step.

#ifndef EMA_SERVER_CORE_SHADOW_VERSION_H_
#define EMA_SERVER_CORE_SHADOW_VERSION_H_

#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "common/protocol/layout.h"
#include "common/schedule/schedule.h"
#include "server/compute/devices.h"
#include "server/core/shadow/buffer_pool.h"

namespace ema {

struct TrackVersion {
  std::shared_ptr<const Buffer> buffer;
  TrackProgress progress;
};

// Once it is published it does not change, and on the host neither do its buffers. On a GPU, the
// next version is written over them. Copies share the buffers.
struct Version {
  // The buffer that holds `tensor` for `track`, and the tensor's place in it.
  const Buffer& BufferOf(size_t track, size_t tensor) const;
  std::byte* DataOf(size_t track, size_t tensor) const;

  std::shared_ptr<const Layout> layout;
  std::shared_ptr<BufferPool> pool;  // Where the tracks' buffers come from.
  std::shared_ptr<const Buffer> constants;
  std::vector<TrackVersion> tracks;
};

// Allocates a version whose values are yet to be written. Given `constants`, it shares those.
absl::StatusOr<Version> AllocateVersion(Device& device, Layout layout, size_t tracks,
                                        std::shared_ptr<const Buffer> constants = nullptr);

// The same on the host, where it leaves the first touch of small pages to whoever writes. It asks
// no budget.
absl::StatusOr<Version> AllocateUntouched(HostDevice& host, Layout layout,
                                          const std::vector<TrackProgress>& tracks,
                                          std::shared_ptr<const Buffer> constants = nullptr);

// One tensor of one track.
struct TensorPlace {
  const Version& version;
  size_t track;
  size_t tensor;
};

// Casts between two places on the host. An overflow is an error that names the tensor.
absl::Status CopyTensor(HostDevice& host, const TensorPlace& from, const TensorPlace& to);

// The values of `from`, on the host, under new rules, one for each tensor. A tensor that becomes
// averaged starts from its stored value, and one that is not finite becomes a mask instead. If
// `from` has fewer than `tracks` tracks, its first one fills the rest.
absl::StatusOr<Version> ChangeRules(HostDevice& host, const Version& from,
                                    const std::vector<Rule>& rules, size_t tracks);

// Both copy the tracks, and share the constants. `tracks` is as for ChangeRules. The buffers of
// `recycled`, which are of the right size and number, are written over instead of allocating.
absl::StatusOr<Version> CopyToGpu(GpuDevice& gpu, const Version& from, size_t tracks,
                                  std::optional<Version> recycled = std::nullopt);
absl::StatusOr<Version> CopyToHost(const Placement& placement, const Version& from);

// The reserve of a running model's pool.
int BuffersToReserve(const Placement& placement, size_t tracks);

// Gives a new version on the host the spare buffers that its first update needs.
absl::Status PrepareSpares(const Placement& placement, const Version& version);

}  // namespace ema

#endif  // EMA_SERVER_CORE_SHADOW_VERSION_H_
