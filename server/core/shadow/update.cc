#include "server/core/shadow/update.h"

#include "common/base/status.h"
#include "common/base/stopwatch.h"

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
  placement.KeepSpares(on_host, true);
  return placement.MoveIn(std::move(on_host), tracks);
}

BlendInput::Action ActionFor(const TensorSpec& tensor) {
  if (tensor.rule == Rule::kAverage) return BlendInput::Action::kAverage;
  const bool checked = tensor.rule == Rule::kCopy && CanAverage(tensor.dtype);
  return checked ? BlendInput::Action::kCheckAndCopy : BlendInput::Action::kCopy;
}

}  // namespace

absl::StatusOr<Update> Update::Begin(const Placement& placement,
                                     std::shared_ptr<const Version> base,
                                     std::vector<TrackMove> moves, const RuleChanges& changes) {
  Update update;
  EMA_ASSIGN_OR_RETURN(update.from_, WithRuleChanges(placement, *base, changes));
  update.placement_ = placement;
  update.base_ = std::move(base);
  update.next_ = update.from_;
  update.moves_ = std::move(moves);
  for (const TrackMove& move : update.moves_) {
    TrackVersion& track = update.next_.tracks[move.track];
    const std::byte* from = track.buffer->data();
    if (update.can_be_dropped()) {
      EMA_ASSIGN_OR_RETURN(track.buffer, update.next_.pool->Acquire());
    }
    track.progress = move.progress;
    update.blends_.push_back({from, track.buffer->data(), move.rate});
  }
  return update;
}

absl::Status Update::Apply(std::span<const WeightsPart> parts,
                           const std::function<void()>& progress) {
  if (non_finite_) return absl::OkStatus();
  const Stopwatch stopwatch;
  std::vector<BlendInput> inputs;
  inputs.reserve(parts.size());
  for (const WeightsPart& part : parts) {
    const TensorSpec& tensor = layout().manifest[part.tensor];
    BlendInput& input = inputs.emplace_back(BlendInput{part.weights, tensor.dtype, part.elements,
                                                       layout().offsets[part.tensor],
                                                       ActionFor(tensor), part.on_gpu});
    input.offset += part.first * input.StoredSize(layout().shadow);
  }
  EMA_ASSIGN_OR_RETURN(const BlendResult result,
                       placement_.device().Blend(inputs, blends_, layout().shadow, progress));
  if (result.non_finite) non_finite_ = parts[*result.non_finite].tensor;
  for (size_t i = 0; i < moves_.size(); ++i) {
    moves_[i].squared_distance += result.squared_distance[i];
  }
  seconds_ += stopwatch.Seconds();
  return absl::OkStatus();
}

}  // namespace ema
