#include "server/core/shadow/update.h"

#include <algorithm>
#include <iterator>

#include "common/base/status.h"
#include "common/base/stopwatch.h"
#include "server/compute/headroom.h"

namespace ema {
namespace {

absl::StatusOr<Version> WithRuleChanges(const Placement& placement, const Version& base,
                                        const RuleChanges& changes) {
  if (changes.empty()) return base;
  const Manifest& manifest = base.layout->manifest;
  std::vector<Rule> rules = RulesOf(manifest);
  bool changed = false;
  for (const auto& [index, rule] : changes) {
    if (index < 0 || index >= std::ssize(manifest)) {
      return InvalidError("a rule change names tensor ", index, " of ", manifest.size());
    }
    const TensorSpec& tensor = manifest[index];
    // A tensor that was not finite became a mask when this change was first made.
    if (tensor.rule == rule || (tensor.rule == Rule::kMask && IsPushed(rule))) continue;
    if (!CanChangeRule(tensor.rule, rule) ||
        (rule == Rule::kAverage && !CanAverage(tensor.dtype))) {
      return InvalidError(TensorText(tensor.name), " cannot go from the rule ",
                          RuleName(tensor.rule), " to ", RuleName(rule));
    }
    rules[index] = rule;
    changed = true;
  }
  if (!changed) return base;
  const size_t tracks = base.tracks.size();
  Version on_host = base;
  if (placement.gpu != nullptr) {
    EMA_ASSIGN_OR_RETURN(on_host,
                         AllocateVersion(*placement.host, *base.layout, tracks, base.constants));
    EMA_RETURN_IF_ERROR(placement.CopyOut(base, on_host));
  }
  EMA_ASSIGN_OR_RETURN(on_host, ChangeRules(*placement.host, on_host, rules, tracks));
  return placement.MoveIn(std::move(on_host), tracks);
}

BlendInput::Action ActionFor(const TensorSpec& tensor) {
  if (tensor.rule == Rule::kAverage) return BlendInput::Action::kAverage;
  const bool checked = tensor.rule == Rule::kCopy && CanAverage(tensor.dtype);
  return checked ? BlendInput::Action::kCheckAndCopy : BlendInput::Action::kCopy;
}

Room RoomForSpare(const Placement& placement, const Layout& layout) {
  return {&placement.host->budget(), layout.track_bytes / kTrainerMemoryParts};
}

// A spare for only some of the tracks would be allocated in vain, again and again.
bool HasRoomForAllSpares(const Placement& placement, const Version& version) {
  const int64_t lacking = 2 * std::ssize(version.tracks) - version.pool->CountUnheld();
  if (version.tracks.size() == 1 || lacking <= 0) return true;
  const auto [budget, headroom] = RoomForSpare(placement, *version.layout);
  const int64_t bytes = lacking * version.layout->track_bytes;
  return budget->Reserve(bytes).ok() && placement.host->CheckRoom(bytes + headroom).ok();
}

}  // namespace

std::vector<BlendInput> InputsOf(const Layout& layout, std::span<const WeightsPart> parts) {
  std::vector<BlendInput> inputs;
  inputs.reserve(parts.size());
  for (const WeightsPart& part : parts) {
    const TensorSpec& tensor = layout.manifest[part.tensor];
    BlendInput& input = inputs.emplace_back(BlendInput{part.weights, tensor.dtype, part.elements,
                                                       layout.offsets[part.tensor],
                                                       ActionFor(tensor), part.on_gpu});
    input.offset += part.first * input.StoredSize(layout.shadow);
  }
  return inputs;
}

absl::StatusOr<Update> Update::Begin(const Placement& placement,
                                     std::shared_ptr<const Version> base,
                                     std::vector<TrackMove> moves, const RuleChanges& changes,
                                     Spares spares) {
  Update update;
  EMA_ASSIGN_OR_RETURN(update.from_, WithRuleChanges(placement, *base, changes));
  update.placement_ = placement;
  update.base_ = std::move(base);
  update.next_ = update.from_;
  update.moves_ = std::move(moves);
  if (placement.mode == UpdateMode::kShared && spares != Spares::kNone &&
      (spares == Spares::kAlways || HasRoomForAllSpares(placement, update.from_))) {
    const Room room = spares == Spares::kIfRoom ? RoomForSpare(placement, update.layout()) : Room();
    absl::Status taken;
    for (const TrackMove& move : update.moves_) taken.Update(update.TakeSpare(move.track, room));
    if (spares == Spares::kAlways) EMA_RETURN_IF_ERROR(taken);
    update.can_be_dropped_ = taken.ok();
    if (!taken.ok()) update.next_ = update.from_;
  }
  for (const TrackMove& move : update.moves_) {
    update.next_.tracks[move.track].progress = move.progress;
  }
  return update;
}

absl::Status Update::TakeSpare(size_t track, const Room& room) {
  EMA_ASSIGN_OR_RETURN(next_.tracks[track].buffer, next_.pool->Acquire(room));
  next_.tracks[track].offset = 0;
  return absl::OkStatus();
}

std::vector<size_t> Update::MovesThat(bool stay) const {
  std::vector<size_t> found;
  for (size_t i = 0; i < moves_.size(); ++i) {
    const size_t track = moves_[i].track;
    if ((next_.tracks[track].buffer == from_.tracks[track].buffer) == stay) found.push_back(i);
  }
  return found;
}

bool Update::takes_spares() const { return !MovesThat(/*stay=*/false).empty(); }

absl::Status Update::Check(std::span<const WeightsPart> parts,
                           const std::function<void()>& progress) {
  std::vector<WeightsPart> unchecked;
  std::ranges::copy_if(parts, std::back_inserter(unchecked),
                       [](const WeightsPart& part) { return !part.is_checked; });
  return Blend(unchecked, {}, progress);
}

absl::StatusOr<bool> Update::Place(bool overdraw) {
  for (const size_t move : MovesThat(/*stay=*/true)) {
    const size_t track = moves_[move].track;
    const Holder holder = from_.pool->HolderOf(*from_.tracks[track].buffer);
    if (holder == Holder::kNobody) continue;
    const bool may_wait = holder == Holder::kDisk;
    const absl::Status taken =
        TakeSpare(track, may_wait && !overdraw ? RoomForSpare(placement_, layout()) : Room());
    if (may_wait && absl::IsResourceExhausted(taken)) return false;
    EMA_RETURN_IF_ERROR(WithContext(
        taken,
        "a snapshot or a state_dict of its last step is still held, so it cannot be updated "
        "in place; let go of that before the next push"));
  }
  // Also in a spare buffer, so that the tracks go on moving the same way.
  for (const TrackMove& move : moves_) {
    next_.tracks[move.track].offset =
        Slide(layout().track_bytes).Opposite(from_.tracks[move.track].offset);
  }
  return true;
}

std::vector<SlidingTrack> Update::Sliding(const std::vector<size_t>& moves) const {
  std::vector<SlidingTrack> tracks;
  for (const size_t move : moves) {
    const TrackVersion& track = next_.tracks[moves_[move].track];
    tracks.push_back({track.buffer->data(), track.offset, moves_[move].rate});
  }
  return tracks;
}

absl::Status Update::Prepare(std::span<const WeightsPart> parts,
                             const std::function<void()>& progress) {
  if (takes_spares()) EMA_RETURN_IF_ERROR(Blend(parts, MovesThat(/*stay=*/false), progress));
  if (non_finite_) return absl::OkStatus();
  const Stopwatch stopwatch;
  to_slide_ = MovesThat(/*stay=*/true);
  for (const SlidingTrack& track : Sliding(to_slide_)) Slide(layout().track_bytes).Begin(track);
  // Under new rules the tracks are copies, which nobody else has seen.
  if (from_.pool != base_->pool) SlideTracks(parts, progress);
  seconds_ += stopwatch.Seconds();
  return absl::OkStatus();
}

std::optional<double> Update::RateLeft(size_t track) const {
  for (const size_t move : to_slide_) {
    if (moves_[move].track == track) return moves_[move].rate;
  }
  return std::nullopt;
}

void Update::SlideTracks(std::span<const WeightsPart> parts,
                         const std::function<void()>& progress) {
  const std::vector<size_t> moves = std::exchange(to_slide_, {});
  const std::vector<double> distances =
      Slide(layout().track_bytes)
          .Run(InputsOf(layout(), parts), Sliding(moves), layout().shadow, placement_.host->pool(),
               progress);
  for (size_t i = 0; i < moves.size(); ++i) moves_[moves[i]].squared_distance = distances[i];
}

absl::Status Update::Apply(std::span<const WeightsPart> parts,
                           const std::function<void()>& progress) {
  if (!slides()) return Blend(parts, MovesThat(/*stay=*/!can_be_dropped_), progress);
  const Stopwatch stopwatch;
  SlideTracks(parts, progress);
  seconds_ += stopwatch.Seconds();
  return absl::OkStatus();
}

absl::Status Update::Blend(std::span<const WeightsPart> parts, const std::vector<size_t>& moves,
                           const std::function<void()>& progress) {
  if (non_finite_) return absl::OkStatus();
  const Stopwatch stopwatch;
  std::vector<BlendTrack> blends;
  for (const size_t move : moves) {
    const size_t track = moves_[move].track;
    blends.push_back({from_.tracks[track].data(), next_.tracks[track].data(), moves_[move].rate});
  }
  EMA_ASSIGN_OR_RETURN(
      const BlendResult result,
      placement_.device().Blend(InputsOf(layout(), parts), blends, layout().shadow, progress));
  if (result.non_finite) non_finite_ = parts[*result.non_finite].tensor;
  for (size_t i = 0; i < moves.size(); ++i) {
    moves_[moves[i]].squared_distance += result.squared_distance[i];
  }
  seconds_ += stopwatch.Seconds();
  return absl::OkStatus();
}

}  // namespace ema
