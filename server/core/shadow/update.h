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
#include "server/compute/slide.h"
#include "server/core/shadow/placement.h"

namespace ema {

// Some of one tensor's weights. A part that is not the whole tensor has no strides.
struct WeightsPart {
  size_t tensor;
  StridedView weights;
  int64_t first;
  int64_t elements;
  bool on_gpu = false;
  bool is_checked = false;  // The trainer has found it finite.
};

std::vector<BlendInput> InputsOf(const Layout& layout, std::span<const WeightsPart> parts);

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

// Whether an update of shared buffers takes spare ones, and so can be dropped.
enum class Spares : uint8_t { kAlways, kIfRoom, kNone };

// For one thread.
class Update {
 public:
  // Takes any `changes`.
  static absl::StatusOr<Update> Begin(const Placement& placement,
                                      std::shared_ptr<const Version> base,
                                      std::vector<TrackMove> moves, const RuleChanges& changes,
                                      Spares spares);

  // With the push's rule changes made.
  const Layout& layout() const { return *next_.layout; }

  // Whether it writes only to spare buffers. If not, Model::FinishPush alone may apply it, and to
  // all the weights at once.
  bool can_be_dropped() const { return can_be_dropped_; }
  // Whether it writes over shared buffers. Then Check, Place and Prepare come before Apply.
  bool slides() const { return !can_be_dropped_ && placement_.mode == UpdateMode::kShared; }

  // Looks for weights that are not finite.
  absl::Status Check(std::span<const WeightsPart> parts, const std::function<void()>& progress);
  // In the trainer's turn: finds a spare buffer for each track that somebody holds. False if there
  // is no room for one, and only the disk holds its track. With `overdraw` it asks no budget.
  absl::StatusOr<bool> Place(bool overdraw);
  // In the same turn: does all that leaves the base as it is.
  absl::Status Prepare(std::span<const WeightsPart> parts, const std::function<void()>& progress);
  // After that, the rate of a track that has yet to slide.
  std::optional<double> RateLeft(size_t track) const;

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
  // The time spent on the weights.
  double seconds() const { return seconds_; }
  // Whether any track goes to another buffer.
  bool takes_spares() const;

 private:
  Update() = default;

  // Those that stay in their buffers, or the others.
  std::vector<size_t> MovesThat(bool stay) const;
  absl::Status TakeSpare(size_t track, const Room& room);
  // Both take positions in `moves_`.
  absl::Status Blend(std::span<const WeightsPart> parts, const std::vector<size_t>& moves,
                     const std::function<void()>& progress);
  std::vector<SlidingTrack> Sliding(const std::vector<size_t>& moves) const;
  void SlideTracks(std::span<const WeightsPart> parts, const std::function<void()>& progress);

  Placement placement_{};
  std::shared_ptr<const Version> base_;
  Version from_;  // `base_`, under the new rules.
  Version next_;
  std::vector<TrackMove> moves_;
  bool can_be_dropped_ = false;
  std::vector<size_t> to_slide_;  // Positions in `moves_`.
  std::optional<size_t> non_finite_;
  double seconds_ = 0;
};

}  // namespace ema

#endif  // EMA_SERVER_CORE_SHADOW_UPDATE_H_
