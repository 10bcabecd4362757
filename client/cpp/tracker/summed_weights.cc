#include "client/cpp/tracker/summed_weights.h"

#include <algorithm>

#include "common/base/hash.h"
#include "common/base/status.h"

namespace ema {
namespace {

uint64_t HashOf(const StreamedTensor& tensor) {
  uint64_t hash = 0;
  WriteByteStream({&tensor, 1}, [&](const std::string& bytes) {
    hash = XXH3_64bits_withSeed(bytes.data(), bytes.size(), hash);
    return absl::OkStatus();
  }).IgnoreError();
  return hash;
}

absl::StatusOr<Addition> ToAddition(const TensorSpec& tensor, const TensorDelta& delta) {
  TensorSpec expected{.dtype = delta.dtype, .shape = tensor.shape};
  if (delta.rows && !expected.shape.empty()) expected.shape[0] = std::ssize(*delta.rows);
  if (delta.shape != expected.shape || (delta.rows && tensor.shape.empty())) {
    return MismatchError(TensorText(delta.name), " has shape ", ShapeText(tensor.shape),
                         ", and its delta ",
                         delta.rows ? absl::StrCat("of ", delta.rows->size(), " rows ") : "",
                         "has shape ", ShapeText(delta.shape));
  }
  Addition addition{
      delta.dtype,
      {static_cast<const std::byte*>(delta.values), static_cast<size_t>(expected.bytes())}};
  if (delta.rows) addition.rows = *delta.rows;
  EMA_RETURN_IF_ERROR(ValidateAddition(tensor, addition));
  return addition;
}

}  // namespace

SummedWeights::SummedWeights(const TrackedModel& model, GpuCopier& copier, Notify notify)
    : model_(model), copier_(copier), notify_(std::move(notify)) {}

void SummedWeights::Restart() {
  begun_ = false;
  hashes_.clear();
  last_plan_.reset();
  undo_.clear();
}

void SummedWeights::Restart(const InitialState& weights) {
  Restart();
  for (const auto& [tensor, data] : weights.Pushed()) hashes_[tensor] = HashOf(data);
}

void SummedWeights::Restart(const PushJob& push) {
  Restart();
  last_plan_ = push.plan;
  last_slot_ = push.loan.slot();
}

void SummedWeights::HashLastPush(const Additions* only) {
  const std::shared_ptr<const CapturePlan> plan = std::exchange(last_plan_, {}).lock();
  const std::shared_ptr<const Slot> slot = last_slot_.lock();
  std::vector<size_t> tensors;
  for (size_t i = 0; i < model_.manifest().size(); ++i) {
    if (IsPushed(model_.manifest()[i].rule)) tensors.push_back(i);
  }
  if (!plan || !slot || plan->places.size() != tensors.size()) return;
  const std::vector<StreamedTensor> data = plan->Data(*slot);
  for (size_t i = 0; i < tensors.size(); ++i) {
    const bool was_copied = data[i].view.data != nullptr && plan->places[i].lent == nullptr;
    if (was_copied && (only == nullptr || only->contains(tensors[i]))) {
      hashes_[tensors[i]] = HashOf(data[i]);
    }
  }
}

absl::StatusOr<SummedWeights::Additions> SummedWeights::Resolve(
    const std::vector<TensorDelta>& deltas) {
  const Manifest& manifest = model_.manifest();
  if (tensors_.empty()) {
    for (size_t i = 0; i < manifest.size(); ++i) {
      for (const std::string& name : manifest[i].names()) tensors_.emplace(name, i);
    }
  }
  Additions additions;
  for (const TensorDelta& delta : deltas) {
    const auto found = tensors_.find(delta.name);
    if (found == tensors_.end())
      return MismatchError(TensorText(delta.name), " was not registered");
    const TensorSpec& tensor = manifest[found->second];
    if (tensor.rule == Rule::kIgnore) continue;
    EMA_ASSIGN_OR_RETURN(const Addition addition, ToAddition(tensor, delta));
    if (!additions.emplace(found->second, addition).second) {
      return InvalidError(TensorText(tensor.name), " has two deltas; a tied tensor takes one");
    }
  }
  return additions;
}

absl::Status SummedWeights::Add(const std::vector<TensorDelta>& deltas) {
  EMA_ASSIGN_OR_RETURN(const Additions additions, Resolve(deltas));
  if (slot_.use_count() > 1) {  // A daemon may have a step to finish from it.
    EMA_ASSIGN_OR_RETURN(const std::shared_ptr<Slot> own, Slot::Create(slot_->size));
    std::copy_n(slot_->mapping.data(), slot_->mapping.size(), own->mapping.data());
    slot_ = own;
  }
  for (; !undo_.empty(); undo_.pop_back()) {
    std::ranges::copy(undo_.back().second, slot_->mapping.data() + undo_.back().first);
  }
  keeps_undo_ =
      !std::ranges::all_of(additions, [](const auto& one) { return AllFinite(one.second); });
  EMA_RETURN_IF_ERROR(Arrange());
  // A failure halfway leaves no sum to go on with.
  EMA_RETURN_IF_ERROR(std::exchange(begun_, false) ? Continue(additions) : Begin(additions));
  begun_ = true;
  return absl::OkStatus();
}

absl::Status SummedWeights::Arrange() {
  if (plan_ && generation_ == model_.generation()) return absl::OkStatus();
  auto plan = std::make_shared<CapturePlan>(
      model_, [](size_t /*tensor*/) { return Route{Route::Kind::kSummed}; });
  plan->not_lent = "100% are sums of deltas";
  if (!plan_ || plan->staged != plan_->staged) {
    absl::StatusOr<std::shared_ptr<Slot>> slot = Slot::Create(plan->slot_size);
    EMA_RETURN_IF_ERROR(WithContext(slot.status(), "cannot keep the weights"));
    // A tensor has thawed. The sum so far tells which of the others the model has kept up with.
    for (const size_t i : begun_ ? plan_->staged : std::vector<size_t>()) {
      hashes_[i] = HashOf(
          {{DataOf(i), model_.manifest()[i].element_size()}, model_.manifest()[i].elements()});
    }
    slot_ = *std::move(slot);
    begun_ = false;
  }
  plan_ = std::move(plan);
  generation_ = model_.generation();
  return absl::OkStatus();
}

// Where the model is still as it was last pushed, the trainer has not added the delta to it.
absl::Status SummedWeights::Begin(const Additions& additions) {
  const std::vector<size_t>& tensors = plan_->staged;
  HashLastPush(&additions);
  for (const size_t tensor : tensors) EMA_RETURN_IF_ERROR(TakeFromModel(tensor));
  for (const auto& [tensor, addition] : additions) {
    const TensorSpec& spec = model_.manifest()[tensor];
    const auto last = hashes_.find(tensor);
    if (last != hashes_.end() &&
        last->second == HashOf({{DataOf(tensor), spec.element_size()}, spec.elements()})) {
      Apply(tensor, addition);
    }
  }
  hashes_.clear();
  EMA_ASSIGN_OR_RETURN(stamps_, model_.Stamps(tensors));
  return absl::OkStatus();
}

absl::Status SummedWeights::Continue(const Additions& additions) {
  const std::vector<size_t>& tensors = plan_->staged;
  EMA_ASSIGN_OR_RETURN(const std::vector<Stamp> stamps, model_.Stamps(tensors));
  std::vector<size_t> differing;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const size_t tensor = tensors[i];
    const bool written = stamps[i] != stamps_[i];
    const auto found = additions.find(tensor);
    if (found == additions.end()) {
      if (written) EMA_RETURN_IF_ERROR(TakeFromModel(tensor));
      continue;
    }
    // To look at a GPU would be to wait for it. A model that is one delta behind is no mistake.
    const Weight& weight = model_.weight(tensor);
    const bool checks =
        written && weight.gpu == kOnHost && !weight.mirrored && !EqualsModel(tensor, found->second);
    Apply(tensor, found->second);
    if (!checks || EqualsModel(tensor, found->second)) continue;
    differing.push_back(tensor);
    EMA_RETURN_IF_ERROR(TakeFromModel(tensor));
  }
  stamps_ = stamps;
  if (!differing.empty() && !std::exchange(warned_, true)) {
    notify_(Notice::Kind::kSlowPath,
            absl::StrCat("copying ", TensorsText(model_.manifest(), differing),
                         " from the model, where more has changed than the delta says"));
  }
  return absl::OkStatus();
}

void SummedWeights::Apply(size_t tensor, const Addition& addition) {
  const TensorSpec& spec = model_.manifest()[tensor];
  const auto keep = [&](int64_t first, int64_t count) {
    std::byte* data = DataOf(tensor) + first * spec.element_size();
    undo_.emplace_back(data - slot_->mapping.data(),
                       std::vector(data, data + count * spec.element_size()));
  };
  if (keeps_undo_) ForEachRange(spec, addition, keep);
  ema::Add(spec, addition, DataOf(tensor));
}

absl::Status SummedWeights::TakeFromModel(size_t tensor) {
  EMA_RETURN_IF_ERROR(model_.PrepareToRead({tensor}));
  StridedView view = model_.View(tensor);
  std::vector<std::byte> downloaded;
  if (model_.weight(tensor).gpu != kOnHost) {
    downloaded.resize(*model_.Extent(tensor));
    EMA_RETURN_IF_ERROR(copier_.Download(tensor, downloaded.data()));
    view.data = downloaded.data();
  }
  const int64_t elements = model_.manifest()[tensor].elements();
  if (elements > 0) Gather(view, 0, elements, DataOf(tensor));
  return absl::OkStatus();
}

bool SummedWeights::EqualsModel(size_t tensor, const Addition& where) const {
  bool equal = true;
  ForEachRange(model_.manifest()[tensor], where, [&](int64_t first, int64_t count) {
    equal = equal &&
            (count == 0 || SameBytes(model_.View(tensor), {tensor, first, count}, DataOf(tensor)));
  });
  return equal;
}

}  // namespace ema
