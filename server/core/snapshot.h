// What one reader gets of a version.

#ifndef EMA_SERVER_CORE_SNAPSHOT_H_
#define EMA_SERVER_CORE_SNAPSHOT_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/stats.h"
#include "server/core/version.h"

namespace ema {

struct SnapshotFilter {
  std::optional<Dtype> dtype;      // What real floats are cast to.
  std::vector<std::string> names;  // Globs. Empty means every tensor.
};

// Its bytes stay as they are while it lives, or a descriptor from one of its buffers does.
struct HeldSnapshot {
  struct Tensor {
    TensorSpec spec;    // With the dtype that is served.
    size_t buffer = 0;  // Neither this nor `offset` applies to a tensor that is ignored.
    int64_t offset = 0;
  };

  std::string run_id;
  RunState state = RunState::kRunning;
  std::string track;
  TrackProgress progress;
  std::vector<std::shared_ptr<const Buffer>> buffers;
  std::vector<Tensor> tensors;
};

// Fills in `progress`, `buffers` and `tensors`. Only tensors that are cast are copied.
absl::StatusOr<HeldSnapshot> HoldSnapshot(Device& device, const Version& version, size_t track,
                                          const SnapshotFilter& filter);

}  // namespace ema

#endif  // EMA_SERVER_CORE_SNAPSHOT_H_
