// What one reader gets of a version.

#ifndef EMA_SERVER_CORE_SHADOW_SNAPSHOT_H_
#define EMA_SERVER_CORE_SHADOW_SNAPSHOT_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/protocol/stats.h"
#include "server/core/shadow/version.h"

namespace ema {

struct SnapshotFilter {
  std::optional<Dtype> dtype;      // What real floats are cast to.
  std::vector<std::string> names;  // Globs. Empty means every tensor.
  std::set<uint32_t> positions;    // Among those that match. Empty means all.
  bool past_budget = false;        // For the trainer, which must be able to save its state.
  bool may_be_empty = false;       // For a shard, since another may have the names.
};

// Its bytes stay as they are while it lives, or a descriptor from one of its buffers does.
struct ServedSnapshot {
  struct Tensor {
    TensorSpec spec;    // With the dtype that is served.
    size_t buffer = 0;  // Neither this nor `offset` applies to a tensor that is ignored.
    int64_t offset = 0;
  };

  std::string run_id;
  std::string lineage;
  RunState state = RunState::kRunning;
  std::string track;
  TrackProgress progress;
  std::vector<std::shared_ptr<const Buffer>> buffers;
  std::vector<Tensor> tensors;
};

// A snapshot whose memory is ready, and the copies that it still lacks: tensors that are cast, and
// all of a track that is not pinned. The rest are the version's own bytes.
class PendingSnapshot {
 public:
  // `pin` is for a version on the host whose buffers never change.
  static absl::StatusOr<PendingSnapshot> Prepare(HostDevice& host, const Version& version,
                                                 size_t track, const SnapshotFilter& filter,
                                                 bool pin);

  // Copies from the track's buffer, which is on `device`, alive and at rest. Fills in `buffers` and
  // `tensors`.
  absl::StatusOr<ServedSnapshot> Finish(Device& device) &&;

 private:
  struct Copy {
    size_t served;  // Its position in the snapshot.
    const std::byte* from;
    Dtype from_dtype;
  };

  absl::Status Make(Device& device, const std::vector<Copy>& copies) const;

  ServedSnapshot snapshot_;
  std::shared_ptr<const Buffer> pinned_;
  std::vector<Copy> from_track_;
};

}  // namespace ema

#endif  // EMA_SERVER_CORE_SHADOW_SNAPSHOT_H_
