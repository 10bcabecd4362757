#include "server/core/shadow/update.h"

#include "common/base/status.h"
#include "common/base/stopwatch.h"

namespace ema {
namespace {

absl::StatusOr<Version> WithRuleChanges(const Placement& placement, const Version& base,
                                        const PushSpec& push) {
  if (push.rule_changes.empty()) return base;
  const Manifest& manifest = base.layout->manifest;
  std::vector<Rule> rules;
  rules.reserve(manifest.size());
  for (const TensorSpec& tensor : manifest) rules.push_back(tensor.rule);
  bool changed = false;
  for (const auto& [index, rule] : push.rule_changes) {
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
  if (placement.gpu == nullptr) {
    EMA_ASSIGN_OR_RETURN(Version version, ChangeRules(*placement.host, base, rules, tracks));
    version.pool->SetReserve(BuffersToReserve(placement, tracks));
    return version;
  }
  EMA_ASSIGN_OR_RETURN(Version on_host, CopyToHost(placement, base));
  EMA_ASSIGN_OR_RETURN(on_host, ChangeRules(*placement.host, on_host, rules, tracks));
  return CopyToGpu(*placement.gpu, on_host, tracks);
}

BlendInput::Action ActionFor(const TensorSpec& tensor) {
  if (tensor.rule == Rule::kAverage) return BlendInput::Action::kAverage;
  const bool checked = tensor.rule == Rule::kCopy && CanAverage(tensor.dtype);
  return checked ? BlendInput::Action::kCheckAndCopy : BlendInput::Action::kCopy;
}

}  // namespace

Update::Update(const Placement& placement, std::shared_ptr<const Version> base, Version from,
               PushSpec push)
    : placement_(placement),
      base_(std::move(base)),
      from_(std::move(from)),
      next_(from_),
      push_(std::move(push)) {}

absl::StatusOr<Update> Update::Begin(const Placement& placement,
                                     std::shared_ptr<const Version> base,
                                     const std::vector<TrackSpec>& tracks, PushSpec push) {
  EMA_ASSIGN_OR_RETURN(Version from, WithRuleChanges(placement, *base, push));
  Update update(placement, std::move(base), std::move(from), std::move(push));
  const PushSpec& spec = update.push_;
  for (size_t i = 0; i < tracks.size(); ++i) {
    const TrackVersion& old = update.from_.tracks[i];
    if (!tracks[i].schedule.IsDue(old.progress.step, spec.step)) continue;
    const auto given = spec.decays.find(tracks[i].name);
    const DecayStep decay =
        Advance(tracks[i].schedule, old.progress, spec.step, spec.samples,
                given == spec.decays.end() ? std::nullopt : std::optional(given->second));
    std::shared_ptr<const Buffer> buffer = old.buffer;
    if (!placement.in_place()) {
      EMA_ASSIGN_OR_RETURN(buffer, update.next_.pool->Acquire());
    }
    update.moves_.push_back({i, decay});
    update.blends_.push_back({old.buffer->data(), buffer->data(), decay.rate});
    update.next_.tracks[i] = {std::move(buffer), decay.progress};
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
                       placement_.shadow().Blend(inputs, blends_, layout().shadow, progress));
  if (result.non_finite) non_finite_ = parts[*result.non_finite].tensor;
  for (size_t i = 0; i < moves_.size(); ++i) {
    moves_[i].squared_distance += result.squared_distance[i];
  }
  seconds_ += stopwatch.Seconds();
  return absl::OkStatus();
}

}  // namespace ema
