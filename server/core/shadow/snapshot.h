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
  bool by_trainer = false;         // It mostly lets go before its next push.
  bool takes_files = false;        // Otherwise what lies in a file is copied.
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

// Whether a copy of what `filter` asks of a track is much smaller than the track.
bool IsSmallerAsCopy(const Layout& layout, const SnapshotFilter& filter);

// Says of a lack of memory that it refuses a reader.
absl::Status NoRoomForSnapshot(const absl::Status& status);

// A snapshot whose memory is ready, and the copies that it still lacks: tensors that are cast, and
// all of a track that is not pinned. The rest are the version's own bytes.
class PendingSnapshot {
 public:
  // If the track `is_pinned`, its buffer is on the host, and never changes.
  static absl::StatusOr<PendingSnapshot> Prepare(HostDevice& host, const Version& version,
                                                 size_t track, const SnapshotFilter& filter,
                                                 bool is_pinned);

  // Copies about `elements` more from `track`, which is on `device`, at rest, and laid out as the
  // version was. Returns whether it has all now.
  absl::StatusOr<bool> CopySome(Device& device, const TrackVersion& track, int64_t elements);
  // Forgets what CopySome has copied.
  void Rewind() { next_ = first_ = 0; }

  // Copies the rest, and fills in `buffers` and `tensors`.
  absl::StatusOr<ServedSnapshot> Finish(Device& device, const TrackVersion& track) &&;

 private:
  struct Copy {
    size_t served;  // Its position in the snapshot.
    int64_t offset;
    Dtype from_dtype;
  };

  // As CopySome, for any list and buffer.
  absl::StatusOr<bool> Make(Device& device, const std::vector<Copy>& copies, const std::byte* from,
                            int64_t elements);

  ServedSnapshot snapshot_;
  std::vector<Copy> from_track_;
  size_t next_ = 0;    // The copy to go on with,
  int64_t first_ = 0;  // and its element.
};

}  // namespace ema

#endif  // EMA_SERVER_CORE_SHADOW_SNAPSHOT_H_
