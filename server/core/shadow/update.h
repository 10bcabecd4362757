// One push on its way to becoming a version.

#ifndef EMA_SERVER_CORE_SHADOW_UPDATE_H_
#define EMA_SERVER_CORE_SHADOW_UPDATE_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "common/schedule/schedule.h"
#include "server/core/run/decay.h"
#include "server/core/run/limits.h"
#include "server/core/shadow/version.h"

namespace ema {

// As ema.v1.PushHeader.
struct PushSpec {
  uint64_t tracker_id = 0;
  int64_t step = 0;
  int64_t samples = 0;
  DecayOverrides decays;
  std::vector<std::pair<int64_t, Rule>> rule_changes;
  double trainer_wait_seconds = 0;
  double trainer_stall_seconds = 0;
  int64_t previous_step = 0;
  Limit max_gap = Limits().step_gap;  // The daemon's.
};

// Some of one tensor's weights. A part that is not the whole tensor has no strides.
struct WeightsPart {
  size_t tensor;
  StridedView weights;
  int64_t first;
  int64_t elements;
  bool on_gpu = false;
};

// On the host it writes only to spare buffers, so dropping it changes nothing. One that is in place
// is applied by Model::ApplyInPlace alone. For one thread.
class Update {
 public:
  // A track that this push moves.
  struct Move {
    size_t track;
    DecayStep decay;
    double squared_distance = 0;
  };

  // `push` is ahead of `base` and has passed ValidatePush.
  static absl::StatusOr<Update> Begin(const Placement& placement,
                                      std::shared_ptr<const Version> base,
                                      const std::vector<TrackSpec>& tracks, PushSpec push);

  // With the push's rule changes made.
  const Layout& layout() const { return *next_.layout; }

  // Blends some weights into every track that moves. Before the update is published, the calls
  // must have covered each element of layout().pushed once.
  absl::Status Apply(std::span<const WeightsPart> parts,
                     const std::function<void()>& progress = nullptr);

  const Placement& placement() const { return placement_; }
  const PushSpec& push() const { return push_; }
  const std::shared_ptr<const Version>& base() const { return base_; }
  const Version& next() const { return next_; }
  const std::vector<Move>& moves() const { return moves_; }
  // A tensor whose weights were not finite. The update is then of no use.
  std::optional<size_t> non_finite() const { return non_finite_; }
  // The time spent in Apply.
  double seconds() const { return seconds_; }

 private:
  Update(const Placement& placement, std::shared_ptr<const Version> base, Version from,
         PushSpec push);

  Placement placement_;
  std::shared_ptr<const Version> base_;
  Version from_;  // `base_`, under the new rules.
  Version next_;
  PushSpec push_;
  std::vector<Move> moves_;
  std::vector<BlendTrack> blends_;
  std::optional<size_t> non_finite_;
  double seconds_ = 0;
};

}  // namespace ema

#endif  // EMA_SERVER_CORE_SHADOW_UPDATE_H_
