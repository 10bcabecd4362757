#include "client/cpp/capture/tracked_model.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <tuple>
#include <unordered_map>

#include "common/base/status.h"

namespace ema {
namespace {

// Equal for two names of one tensor.
auto Identity(const Weight& weight) {
  return std::tuple(weight.data, weight.spec.dtype_name(), weight.spec.shape, weight.strides);
}

bool IsEmpty(const Weight& weight) { return std::ranges::count(weight.spec.shape, 0) > 0; }

absl::Status CheckReadable(const Weight& weight) {
  if (weight.problem.empty()) return absl::OkStatus();
  return InvalidError(TensorText(weight.spec.name), " cannot be tracked: ", weight.problem,
                      "; ignore_names leaves it out");
}

absl::Status ValidateOptions(const RuleOptions& options) {
  if (options.buffers != Rule::kAverage && options.buffers != Rule::kCopy) {
    return InvalidError("buffers takes average or copy, not ", RuleName(options.buffers));
  }
  if (options.frozen == Rule::kMask) return InvalidError("frozen cannot take the rule mask");
  return absl::OkStatus();
}

// Without their rules, which may change.
std::map<std::string, TensorSpec> TrackedByName(const Manifest& manifest) {
  std::map<std::string, TensorSpec> tensors;
  for (const TensorSpec& tensor : manifest) {
    if (tensor.rule == Rule::kIgnore) continue;
    for (const std::string& name : tensor.names()) (tensors[name] = tensor).rule = Rule::kCopy;
  }
  return tensors;
}

}  // namespace

std::vector<std::string> NamesThatDiffer(const Manifest& before, const Manifest& after) {
  std::map<std::string, TensorSpec> differing = TrackedByName(before);
  for (const auto& [name, tensor] : TrackedByName(after)) {
    const auto [entry, is_new] = differing.emplace(name, tensor);
    if (!is_new && entry->second == tensor) differing.erase(entry);
  }
  const auto names = std::views::keys(differing);
  return {names.begin(), names.end()};
}

TrackedModel::TrackedModel(std::shared_ptr<WeightSource> source, RuleOptions options, Notify notify)
    : source_(std::move(source)), options_(std::move(options)), notify_(std::move(notify)) {}

absl::StatusOr<TrackedModel> TrackedModel::Create(std::shared_ptr<WeightSource> source,
                                                  RuleOptions options, Notify notify) {
  EMA_RETURN_IF_ERROR(ValidateOptions(options));
  TrackedModel model(std::move(source), std::move(options), std::move(notify));
  EMA_RETURN_IF_ERROR(model.source_->Refresh(model.weights_).status());
  EMA_RETURN_IF_ERROR(model.BuildManifest());
  for (const auto* globs : {&model.options_.copy_names, &model.options_.ignore_names}) {
    for (const std::string& glob : *globs) {
      const auto matches = [&](const Weight& one) { return MatchesAny({glob}, one.spec.name); };
      if (std::ranges::any_of(model.weights_, matches)) continue;
      model.notify_(Notice::Kind::kWarning,
                    absl::StrCat("no tensor's name matches ", Quoted(glob)));
    }
  }
  return model;
}

Rule TrackedModel::RuleFor(const Weight& weight) const {
  if (weight.role == Role::kTeacher) return Rule::kIgnore;
  if (MatchesAny(options_.ignore_names, weight.spec.name)) return Rule::kIgnore;
  if (MatchesAny(options_.copy_names, weight.spec.name)) return Rule::kCopy;
  if (weight.role == Role::kQuantized) {
    return options_.frozen == Rule::kAverage ? Rule::kCopy : options_.frozen;
  }
  Rule rule = Rule::kAverage;
  if (weight.role == Role::kFrozen) rule = options_.frozen;
  if (weight.role == Role::kBuffer) rule = options_.buffers;
  if (weight.role == Role::kExactBuffer) rule = Rule::kCopy;
  if (CanAverage(weight.spec.dtype)) return rule;
  // An integer parameter can never need a gradient, so that says nothing about whether it changes.
  const bool counts_as_frozen = weight.spec.dtype == Dtype::kOpaque || rule == Rule::kIgnore;
  return rule != Rule::kAverage && counts_as_frozen ? rule : Rule::kCopy;
}

absl::Status TrackedModel::BuildManifest() {
  std::map<decltype(Identity(Weight())), size_t> known;
  for (const Weight& weight : weights_) {
    const Rule rule = RuleFor(weight);
    if (rule != Rule::kIgnore && !IsEmpty(weight)) {
      EMA_RETURN_IF_ERROR(CheckReadable(weight));
      const auto [entry, is_new] = known.emplace(Identity(weight), manifest_.size());
      if (!is_new) {
        manifest_[entry->second].aliases.push_back(weight.spec.name);
        continue;
      }
    }
    manifest_.push_back(weight.spec);
    manifest_.back().rule = rule;
  }
  if (std::all_of(manifest_.begin(), manifest_.end(),
                  [](const TensorSpec& tensor) { return tensor.rule == Rule::kIgnore; })) {
    return InvalidError("there is no tensor to track");
  }
  EMA_RETURN_IF_ERROR(ValidateManifest(manifest_));
  EMA_RETURN_IF_ERROR(MatchManifest());
  for (size_t i = 0; i < manifest_.size(); ++i) manifest_[i].rule = wanted_[i];
  return absl::OkStatus();
}

absl::Status TrackedModel::MatchManifest() {
  std::unordered_map<std::string, size_t> unmatched;
  any_mirrored_ = false;
  gpus_.clear();
  for (size_t i = 0; i < weights_.size(); ++i) {
    Weight& weight = weights_[i];
    if (IsRowMajor(weight.spec.shape, weight.strides)) weight.strides.clear();
    if (IsEmpty(weight)) weight.gpu = kOnHost;  // It has no memory anywhere.
    unmatched.emplace(weight.spec.name, i);
    any_mirrored_ |= weight.mirrored;
  }
  sources_.assign(manifest_.size(), 0);
  wanted_.assign(manifest_.size(), Rule::kIgnore);
  for (size_t i = 0; i < manifest_.size(); ++i) {
    const TensorSpec& tensor = manifest_[i];
    for (const std::string& name : tensor.names()) {
      const auto entry = unmatched.extract(name);
      if (!entry && tensor.rule == Rule::kIgnore) continue;
      if (!entry) return MismatchError(TensorText(name), " is missing");
      const Weight& found = weights_[entry.mapped()];
      // Of a tied tensor's names, one that asks for a copy wins, and then one that is averaged.
      const Rule rule = RuleFor(found);
      if (wanted_[i] != Rule::kCopy && (rule == Rule::kCopy || rule < wanted_[i])) {
        wanted_[i] = rule;
      }
      if (tensor.rule == Rule::kIgnore) continue;
      if (found.role == Role::kTeacher) return MismatchError(TensorText(name), " is a teacher's");
      EMA_RETURN_IF_ERROR(CheckSameType(found.spec, tensor));
      EMA_RETURN_IF_ERROR(CheckReadable(found));
      if (name == tensor.name) sources_[i] = entry.mapped();
      if (found.gpu != kOnHost) {
        if (!Extent(i)) {
          return InvalidError(TensorText(name), " is on a GPU and has a negative stride");
        }
        gpus_.insert(found.gpu);
      }
      if (Identity(found) != Identity(weight(i))) {
        return MismatchError(TensorText(name), " is no longer tied to ", Quoted(tensor.name));
      }
    }
  }
  for (const Weight& weight : weights_) {
    if (unmatched.contains(weight.spec.name) && RuleFor(weight) != Rule::kIgnore) {
      return MismatchError(TensorText(weight.spec.name), " was not registered");
    }
  }
  matched_ = true;
  return absl::OkStatus();
}

void TrackedModel::UpdateRules() {
  std::vector<size_t> thawed;
  for (size_t i = 0; i < manifest_.size(); ++i) {
    TensorSpec& tensor = manifest_[i];
    if (tensor.rule == Rule::kIgnore && wanted_[i] != Rule::kIgnore) thawed.push_back(i);
    if (!CanChangeRule(tensor.rule, wanted_[i])) continue;
    tensor.rule = wanted_[i];
    std::erase_if(rule_changes_, [&](const auto& change) { return change.first == i; });
    rule_changes_.emplace_back(i, tensor.rule);
  }
  if (!thawed.empty() && !std::exchange(warned_of_thaw_, true)) {
    notify_(Notice::Kind::kWarning,
            absl::StrCat("training has begun on ", TensorsText(manifest_, thawed),
                         ", which frozen=\"ignore\" left out of the average; use frozen=\"once\" "
                         "for parameters that thaw"));
  }
  ++generation_;
}

void TrackedModel::AdoptRules(const std::vector<Rule>& rules) {
  rule_changes_.clear();
  std::vector<size_t> trained_masks;
  for (size_t i = 0; i < rules.size(); ++i) {
    if (matched_ && manifest_[i].rule == Rule::kAverage && rules[i] == Rule::kMask &&
        weight(i).role == Role::kTrainable) {
      trained_masks.push_back(i);
    }
    manifest_[i].rule = rules[i];
  }
  if (!trained_masks.empty()) {
    notify_(Notice::Kind::kWarning,
            absl::StrCat("the trainable ", TensorsText(manifest_, trained_masks),
                         " held NaN or infinity at registration, and will be copied and never "
                         "averaged; create the tracker after the weights are initialised"));
  }
  UpdateRules();
}

absl::Status TrackedModel::Refresh() {
  const bool was_matched = std::exchange(matched_, false);
  EMA_ASSIGN_OR_RETURN(const bool changed, source_->Refresh(weights_));
  matched_ = was_matched && !changed;
  if (matched_) return absl::OkStatus();
  if (absl::Status status = MatchManifest(); !status.ok()) {
    if (!absl::IsFailedPrecondition(status)) return status;
    return MismatchError(status.message(),
                         "; refresh() adopts the model as it now is, and keeps the other averages");
  }
  UpdateRules();
  return absl::OkStatus();
}

absl::StatusOr<TrackedModel> TrackedModel::Rebuilt() const {
  TrackedModel model(source_, options_, notify_);
  model.weights_ = weights_;
  EMA_RETURN_IF_ERROR(model.BuildManifest());
  // A tensor that was frozen in the course of training keeps its average, whatever `frozen` says.
  std::map<std::string, TensorSpec> tracked = TrackedByName(manifest_);
  for (const Weight& weight : weights_) {
    if (weight.role == Role::kTeacher) tracked.erase(weight.spec.name);
  }
  for (TensorSpec& tensor : model.manifest_) {
    if (tensor.rule == Rule::kIgnore && tracked.contains(tensor.name)) tensor.rule = Rule::kCopy;
  }
  EMA_RETURN_IF_ERROR(model.MatchManifest());
  return model;
}

void TrackedModel::Replace(Manifest manifest) {
  manifest_ = std::move(manifest);
  sources_.assign(manifest_.size(), 0);
  wanted_.assign(manifest_.size(), Rule::kIgnore);
  rule_changes_.clear();
  matched_ = false;
}

StridedView TrackedModel::View(size_t tensor) const {
  const Weight& found = weight(tensor);
  return {found.data, found.spec.element_size(), found.spec.shape, found.strides};
}

std::optional<int64_t> TrackedModel::Extent(size_t tensor) const {
  const StridedView view = View(tensor);
  return view.strides.empty() ? manifest_[tensor].bytes() : StridedExtent(view);
}

std::vector<size_t> TrackedModel::SourceIndices(const std::vector<size_t>& tensors) const {
  std::vector<size_t> indices;
  indices.reserve(tensors.size());
  for (const size_t tensor : tensors) indices.push_back(sources_[tensor]);
  return indices;
}

absl::StatusOr<std::vector<Stamp>> TrackedModel::Stamps(const std::vector<size_t>& tensors) const {
  EMA_ASSIGN_OR_RETURN(std::vector<Stamp> stamps, source_->Stamps(SourceIndices(tensors)));
  if (stamps.size() != tensors.size()) return absl::InternalError("the source lost a stamp");
  return stamps;
}

absl::Status TrackedModel::PrepareToRead(const std::vector<size_t>& tensors) const {
  return any_mirrored_ ? source_->UpdateMirrors(SourceIndices(tensors)) : absl::OkStatus();
}

}  // namespace ema
