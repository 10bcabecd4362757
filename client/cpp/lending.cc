#include "client/cpp/lending.h"

#include <algorithm>
#include <set>
#include <utility>

#include "common/status.h"

namespace ema {
namespace {

// Below this, copying a tensor costs the trainer about what checking its loan would.
constexpr int64_t kSmallestLentBytes = int64_t{16} << 10;
constexpr int kTrials = 3;

}  // namespace

Lending::Lending(TrackedModel& model, ThreadPool& pool, Notify notify)
    : model_(model), pool_(pool), notify_(std::move(notify)), records_(model.manifest().size()) {}

bool Lending::IsCandidate(size_t tensor) const {
  const TensorSpec& spec = model_.manifest()[tensor];
  if (!IsPushed(spec.rule) || records_[tensor].stays_copied) return false;
  const Weight& weight = model_.weight(tensor);
  return weight.fenced && !weight.mirrored && spec.bytes() >= kSmallestLentBytes;
}

const LentBlock* Lending::BlockHolding(size_t tensor) const {
  const StridedView view = model_.View(tensor);
  auto after = blocks_.upper_bound(view.data);
  if (after == blocks_.begin()) return nullptr;
  const LentBlock& block = *(--after)->second;
  const std::optional<int64_t> bytes =
      view.strides.empty() ? model_.manifest()[tensor].bytes() : StridedExtent(view);
  const auto offset = static_cast<int64_t>(reinterpret_cast<uintptr_t>(view.data) -
                                           reinterpret_cast<uintptr_t>(after->first));
  return bytes && offset <= block.mapping().size() - *bytes ? &block : nullptr;
}

void Lending::NoteMoved(size_t tensor) {
  records_[tensor] = {.was_moved = true, .stays_copied = records_[tensor].was_moved};
  plan_is_stale_ = true;
}

absl::StatusOr<std::shared_ptr<const CapturePlan>> Lending::Plan(bool may_lend) {
  trial_slot_.reset();
  LentBlock::DropForkCopies();
  if (!plan_is_stale_ && plan_generation_ == model_.generation()) return plan_;

  for (size_t i = 0; i < records_.size(); ++i) {
    if (!records_[i].lent) continue;
    if (!may_lend || !IsCandidate(i)) {
      records_[i].lent = false;
    } else if (BlockHolding(i) == nullptr) {
      NoteMoved(i);
    }
  }
  if (may_lend) EMA_RETURN_IF_ERROR(LendProven());
  EMA_RETURN_IF_ERROR(ReleaseUnusedBlocks());
  on_trial_.clear();
  for (size_t i = 0; i < records_.size(); ++i) {
    if (may_lend && !records_[i].lent && IsCandidate(i)) on_trial_.push_back(i);
  }
  plan_ = std::make_shared<const CapturePlan>(model_, [this](size_t tensor) {
    return records_[tensor].lent ? BlockHolding(tensor) : nullptr;
  });
  plan_generation_ = model_.generation();
  plan_is_stale_ = false;
  return plan_;
}

absl::Status Lending::LendProven() {
  std::vector<size_t> proven;
  std::vector<size_t> to_move;
  for (size_t i = 0; i < records_.size(); ++i) {
    if (records_[i].lent || records_[i].passed_trials < kTrials || !IsCandidate(i)) continue;
    proven.push_back(i);
    if (BlockHolding(i) == nullptr) to_move.push_back(i);
  }
  if (proven.empty()) return absl::OkStatus();

  using Mappings = std::vector<std::shared_ptr<const Mapping>>;
  std::string why_not = "something else shares their memory";
  const auto allocate = [&](const std::vector<int64_t>& sizes) -> absl::StatusOr<Mappings> {
    EMA_ASSIGN_OR_RETURN(const auto blocks, LentBlock::Allocate(sizes));
    Mappings mappings;
    for (const std::shared_ptr<LentBlock>& block : blocks) {
      blocks_.emplace(block->mapping().data(), block);
      mappings.emplace_back(block, &block->mapping());
    }
    return mappings;
  };
  const absl::Status moved = model_.MoveToShared(to_move, allocate);
  if (absl::IsResourceExhausted(moved)) {
    why_not = std::string(moved.message());
  } else {
    EMA_RETURN_IF_ERROR(moved);
  }
  EMA_RETURN_IF_ERROR(model_.Refresh());

  std::vector<size_t> refused;
  for (const size_t tensor : proven) {
    records_[tensor].lent = BlockHolding(tensor) != nullptr;
    if (records_[tensor].lent) continue;
    NoteMoved(tensor);  // What shares it may be gone after another trial.
    if (records_[tensor].stays_copied) refused.push_back(tensor);
  }
  if (const size_t lent = std::count_if(proven.begin(), proven.end(),
                                        [&](size_t tensor) { return records_[tensor].lent; })) {
    notify_(Notice::Kind::kInfo, absl::StrCat("lending ", lent, " tensors from now on"));
  }
  if (!refused.empty()) {
    notify_(Notice::Kind::kInfo, absl::StrCat("copying ", TensorsText(model_.manifest(), refused),
                                              " instead of lending: ", why_not));
  }
  return absl::OkStatus();
}

absl::Status Lending::ReleaseUnusedBlocks() {
  std::set<const LentBlock*> used;
  for (size_t i = 0; i < records_.size(); ++i) {
    if (records_[i].lent) used.insert(BlockHolding(i));
  }
  for (auto next = blocks_.begin(); next != blocks_.end();) {
    const auto entry = next++;
    if (used.contains(entry->second.get())) continue;
    // Any other owner is a tensor that still lives there.
    if (entry->second.use_count() > 1) EMA_RETURN_IF_ERROR(entry->second->MakePrivate());
    blocks_.erase(entry);
  }
  return absl::OkStatus();
}

absl::Status Lending::Begin(std::shared_ptr<const Slot> slot) {
  if (!on_trial_.empty()) trial_slot_ = std::move(slot);
  if (plan_->lent.empty()) return absl::OkStatus();
  EMA_ASSIGN_OR_RETURN(stamps_, model_.Stamps(plan_->lent));
  return absl::OkStatus();
}

absl::StatusOr<std::vector<size_t>> Lending::Disturbed() {
  EMA_ASSIGN_OR_RETURN(const std::vector<Stamp> now, model_.Stamps(plan_->lent));
  std::vector<size_t> disturbed;
  for (size_t i = 0; i < now.size(); ++i) {
    if (now[i] == stamps_[i]) continue;
    const size_t tensor = disturbed.emplace_back(plan_->lent[i]);
    NoteMoved(tensor);
    if (now[i].address == stamps_[i].address) records_[tensor].stays_copied = true;
  }
  return disturbed;
}

absl::Status Lending::JudgeTrial() {
  const std::shared_ptr<const Slot> slot = std::exchange(trial_slot_, nullptr);
  if (!slot) return absl::OkStatus();
  if (const absl::Status status = model_.Refresh(); !status.ok()) {
    // The next push reports what is wrong with the model.
    return absl::IsCancelled(status) ? status : absl::OkStatus();
  }
  std::vector<size_t> judged = on_trial_;
  std::erase_if(judged, [&](size_t tensor) { return !IsCandidate(tensor); });
  const std::vector<size_t> changed = plan_->Changed(model_, judged, *slot, pool_);
  for (const size_t tensor : judged) plan_is_stale_ |= ++records_[tensor].passed_trials >= kTrials;
  if (changed.empty()) return absl::OkStatus();
  for (const size_t tensor : changed) records_[tensor].stays_copied = true;
  plan_is_stale_ = true;
  notify_(Notice::Kind::kInfo,
          absl::StrCat("copying ", TensorsText(model_.manifest(), changed),
                       " instead of lending: there was a write between a push and the fence"));
  return absl::OkStatus();
}

absl::Status Lending::Close() {
  trial_slot_.reset();
  plan_.reset();
  // The source moves a block back by letting go of it, and its memory is freed only if the block
  // is not held here meanwhile.
  std::vector<std::weak_ptr<LentBlock>> blocks;
  blocks.reserve(blocks_.size());
  for (const auto& entry : blocks_) blocks.push_back(entry.second);
  blocks_.clear();
  absl::Status status = model_.MoveBack();
  for (const std::weak_ptr<LentBlock>& weak : blocks) {
    if (const std::shared_ptr<LentBlock> block = weak.lock()) status.Update(block->MakePrivate());
  }
  return status;
}

}  // namespace ema
