// A model's tracks after one step.

#ifndef EMA_SERVER_CORE_SHADOW_VERSION_H_
#define EMA_SERVER_CORE_SHADOW_VERSION_H_

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "common/protocol/layout.h"
#include "common/schedule/schedule.h"
#include "server/compute/host_device.h"
#include "server/core/shadow/buffer_pool.h"

namespace ema {

struct TrackVersion {
  std::byte* data() const { return buffer->data() + offset; }

  std::shared_ptr<const Buffer> buffer;
  TrackProgress progress;
  int64_t offset = 0;  // Where a Slide has left it.
};

// Once it is published it does not change, and neither do its buffers, unless the next
// version is written over them in place. Copies share the buffers.
struct Version {
  // That of the track which is furthest ahead.
  int64_t step() const;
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

// One with no buffers. Its layout has the sizes of `layout`, and no tensors.
Version HollowVersion(HostDevice& host, const Layout& layout,
                      const std::vector<TrackProgress>& tracks);

// One tensor of one track.
struct TensorPlace {
  const Version& version;
  size_t track;
  size_t tensor;
};

// Casts between two places on the host. An overflow is an error that names the tensor.
absl::Status CopyTensor(HostDevice& host, const TensorPlace& from, const TensorPlace& to);

std::vector<Rule> RulesOf(const Manifest& manifest);

// The values of `from`, on the host, under new rules, one for each tensor. A tensor that becomes
// averaged starts from its stored value, and one that is not finite becomes a mask instead. If
// `from` has fewer than `tracks` tracks, its first one fills the rest.
absl::StatusOr<Version> ChangeRules(HostDevice& host, const Version& from,
                                    const std::vector<Rule>& rules, size_t tracks);

}  // namespace ema

#endif  // EMA_SERVER_CORE_SHADOW_VERSION_H_
