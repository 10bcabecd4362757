// One push on its way to becoming a version.

#ifndef EMA_SERVER_CORE_SHADOW_UPDATE_H_
#define EMA_SERVER_CORE_SHADOW_UPDATE_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "server/core/shadow/placement.h"

namespace ema {

// Some of one tensor's weights. A part that is not the whole tensor has no strides.
struct WeightsPart {
  size_t tensor;
  StridedView weights;
  int64_t first;
  int64_t elements;
  bool on_gpu = false;
};

// What a push does to one track.
struct TrackMove {
  size_t track;
  double rate;
  double log_decay;
  TrackProgress progress;
  double squared_distance = 0;  // Filled in by the update.
};

// New rules, each with the position of its tensor.
using RuleChanges = std::vector<std::pair<int64_t, Rule>>;

// For one thread.
class Update {
 public:
  // Takes any `changes`.
  static absl::StatusOr<Update> Begin(const Placement& placement,
                                      std::shared_ptr<const Version> base,
                                      std::vector<TrackMove> moves, const RuleChanges& changes);

  // With the push's rule changes made.
  const Layout& layout() const { return *next_.layout; }

  // Whether it writes only to spare buffers. If not, Model::FinishPush alone may apply it, and to
  // all the weights at once.
  bool can_be_dropped() const { return placement_.mode == UpdateMode::kSwapped; }

  // Blends some weights into every track that moves. Before the update is published, the calls
  // must have covered each element of layout().pushed once.
  absl::Status Apply(std::span<const WeightsPart> parts,
                     const std::function<void()>& progress = nullptr);

  const Placement& placement() const { return placement_; }
  const std::shared_ptr<const Version>& base() const { return base_; }
  const Version& next() const { return next_; }
  const std::vector<TrackMove>& moves() const { return moves_; }
  // A tensor whose weights were not finite. The update is then of no use.
  std::optional<size_t> non_finite() const { return non_finite_; }
  // The time spent in Apply.
  double seconds() const { return seconds_; }

 private:
  Update() = default;

  Placement placement_{};
  std::shared_ptr<const Version> base_;
  Version from_;  // `base_`, under the new rules.
  Version next_;
  std::vector<TrackMove> moves_;
  std::vector<BlendTrack> blends_;
  std::optional<size_t> non_finite_;
  double seconds_ = 0;
};

}  // namespace ema

#endif  // EMA_SERVER_CORE_SHADOW_UPDATE_H_
