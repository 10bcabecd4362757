#include "client/cpp/lending/lending.h"

#include <algorithm>
#include <array>
#include <functional>
#include <set>
#include <string_view>
#include <utility>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/base/status.h"

namespace ema {
namespace {

// Below this, copying a tensor costs the trainer about what checking its loan would.
constexpr int64_t kSmallestLentBytes = int64_t{16} << 10;
constexpr int kTrials = 3;

constexpr const char* kWritten = "were written between a push and the fence";
constexpr const char* kMoved = "were moved, or share their memory";
constexpr const char* kUnexportable = "are in GPU memory that the daemon cannot map";

// Those on the host, and those on GPUs.
std::array<std::vector<size_t>, 2> SplitByPlace(const TrackedModel& model,
                                                const std::vector<size_t>& tensors) {
  std::array<std::vector<size_t>, 2> parts;
  for (const size_t tensor : tensors) {
    parts[model.weight(tensor).gpu == kOnHost ? 0 : 1].push_back(tensor);
  }
  return parts;
}

}  // namespace

Lending::Lending(TrackedModel& model, ThreadPool& pool, GpuCopier& copier, Notify notify)
    : model_(model),
      pool_(pool),
      copier_(copier),
      exports_(model),
      retrials_(model),
      notify_(std::move(notify)),
      records_(model.manifest().size()) {}

const char* Lending::WhyCopied(size_t tensor) const {
  const Weight& weight = model_.weight(tensor);
  const bool on_host = weight.gpu == kOnHost;
  if (!weight.fenced) return "have no optimizer attached";
  if (model_.manifest()[tensor].bytes() < kSmallestLentBytes) return "are in tensors under 16 KiB";
  if (weight.mirrored) return "have no plain memory of their own";
  if (on_host && !reach_.host) return "go by a transport that cannot lend";
  if (!reach_.may_read_live && (on_host || reach_.gpus.contains(weight.gpu))) {
    return "are copied for when_busy=\"skip\"";
  }
  if (!on_host && !lends_on_gpus_) return "are written by a CUDA graph";
  return records_[tensor].stays_copied;
}

bool Lending::IsCandidate(size_t tensor) const {
  return IsPushed(model_.manifest()[tensor].rule) && WhyCopied(tensor) == nullptr;
}

std::string Lending::DescribeCopies(int64_t all_bytes) const {
  std::map<std::string_view, int64_t> bytes;
  for (size_t i = 0; i < records_.size(); ++i) {
    const TensorSpec& tensor = model_.manifest()[i];
    if (!IsPushed(tensor.rule) || records_[i].lent || tensor.bytes() == 0) continue;
    bytes[IsCandidate(i) ? "are on trial" : WhyCopied(i)] += tensor.bytes();
  }
  std::vector<std::pair<std::string_view, int64_t>> reasons(bytes.begin(), bytes.end());
  std::ranges::sort(reasons, std::greater(), [](const auto& one) { return one.second; });
  return absl::StrJoin(reasons, ", ", [&](std::string* out, const auto& one) {
    absl::StrAppendFormat(out, "%.3g%% %s",
                          100 * static_cast<double>(one.second) / static_cast<double>(all_bytes),
                          std::string(one.first));
  });
}

const LentBlock* Lending::BlockHolding(size_t tensor) const {
  const StridedView view = model_.View(tensor);
  auto after = blocks_.upper_bound(view.data);
  if (after == blocks_.begin()) return nullptr;
  const LentBlock& block = *(--after)->second;
  const std::optional<int64_t> bytes = model_.Extent(tensor);
  const auto offset = static_cast<int64_t>(reinterpret_cast<uintptr_t>(view.data) -
                                           reinterpret_cast<uintptr_t>(after->first));
  return bytes && offset <= block.mapping().size() - *bytes ? &block : nullptr;
}

bool Lending::HasMoved(size_t tensor) const {
  const std::byte* gpu_address = records_[tensor].gpu_address;
  if (gpu_address == nullptr) return BlockHolding(tensor) == nullptr;
  return gpu_address != model_.weight(tensor).data;
}

Route Lending::RouteOf(size_t tensor) const {
  const Weight& weight = model_.weight(tensor);
  if (!records_[tensor].lent) {
    // A trial goes through the host, where it takes none of the trainer's GPU memory.
    const bool stays = stages_on_gpus_ && reach_.gpus.contains(weight.gpu) && !IsCandidate(tensor);
    return {stays ? Route::Kind::kCopyOnGpu : Route::Kind::kCopyToHost};
  }
  if (weight.gpu != kOnHost) return records_[tensor].gpu_route;
  const LentBlock& block = *BlockHolding(tensor);
  return {Route::Kind::kLend, block.region(),
          block.offset() + (weight.data - block.mapping().data())};
}

bool Lending::IsAboutToMove() const {
  return plan_is_stale_ && std::ranges::any_of(on_trial_, [&](size_t tensor) {
           return records_[tensor].passed_trials >= kTrials && IsCandidate(tensor) &&
                  model_.weight(tensor).gpu == kOnHost;
         });
}

void Lending::StopLendingOnGpus(const std::string& why) {
  if (!std::exchange(lends_on_gpus_, false)) return;
  CancelTrial();
  plan_is_stale_ = true;
  notify_(Notice::Kind::kSlowPath, "copying the weights instead of lending: " + why);
}

void Lending::StopStagingOnGpus(const std::string& why) {
  stages_on_gpus_ = false;
  plan_is_stale_ = true;
  notify_(Notice::Kind::kSlowPath, "copying the weights through the host: " + why);
}

void Lending::NoteMoved(size_t tensor) {
  records_[tensor] = {.was_moved = true,
                      .stays_copied = records_[tensor].was_moved ? kMoved : nullptr};
  plan_is_stale_ = true;
}

void Lending::TellCopied(Notice::Kind kind, const std::vector<size_t>& tensors,
                         absl::string_view why) {
  if (tensors.empty()) return;
  notify_(kind, absl::StrCat("copying ", TensorsText(model_.manifest(), tensors),
                             " instead of lending", why));
}

absl::StatusOr<std::shared_ptr<const CapturePlan>> Lending::Plan(const Reach& reach) {
  CancelTrial();
  EMA_RETURN_IF_ERROR(NoteUnseenWrites().status());
  LentBlock::DropForkCopies();
  const std::set<uint64_t> freed = exports_.TakeFreed();
  for (size_t i = 0; !freed.empty() && i < records_.size(); ++i) {
    const std::shared_ptr<const SharedRegion>& region = records_[i].gpu_route.region;
    if (region && freed.contains(region->id)) NoteMoved(i);
  }
  if (!plan_is_stale_ && plan_generation_ == model_.generation() && reach == reach_) return plan_;

  std::vector<size_t> moved_again;
  const bool same_gpus = std::exchange(reach_, reach).gpus == reach.gpus;
  plan_is_stale_ = true;
  for (size_t i = 0; i < records_.size(); ++i) {
    Record& record = records_[i];
    if (!record.lent) continue;
    if (IsCandidate(i) && HasMoved(i)) {
      NoteMoved(i);
      if (record.stays_copied != nullptr) moved_again.push_back(i);
    } else if (!IsCandidate(i) || (!same_gpus && record.gpu_address != nullptr)) {
      record = {record.passed_trials, record.was_moved, record.stays_copied};
    }
  }
  TellCopied(Notice::Kind::kInfo, moved_again, ": there was a second move");
  RuleOutUnexportable();
  EMA_RETURN_IF_ERROR(LendProven());
  EMA_RETURN_IF_ERROR(ReleaseUnusedBlocks());
  on_trial_.clear();
  for (size_t i = 0; i < records_.size(); ++i) {
    if (!records_[i].lent && IsCandidate(i)) on_trial_.push_back(i);
  }
  auto plan =
      std::make_shared<CapturePlan>(model_, [this](size_t tensor) { return RouteOf(tensor); });
  plan->not_lent = DescribeCopies(plan->bytes);
  plan_ = std::move(plan);
  plan_generation_ = model_.generation();
  plan_is_stale_ = false;
  return plan_;
}

void Lending::RuleOutUnexportable() {
  std::vector<size_t> refused;
  for (size_t i = 0; i < records_.size(); ++i) {
    if (records_[i].lent || !IsCandidate(i) || !reach_.gpus.contains(model_.weight(i).gpu)) {
      continue;
    }
    if (exports_.CanExport(i)) continue;
    records_[i].stays_copied = kUnexportable;
    refused.push_back(i);
  }
  TellCopied(Notice::Kind::kSlowPath, refused,
             ", which takes their size again in GPU memory: their allocator has no IPC handles; "
             "turn off expandable_segments and backend:cudaMallocAsync, or pass "
             "shadow_device=\"cpu\"");
}

absl::Status Lending::LendProven() {
  std::vector<size_t> proven;
  for (size_t i = 0; i < records_.size(); ++i) {
    if (!records_[i].lent && records_[i].passed_trials >= kTrials && IsCandidate(i)) {
      proven.push_back(i);
    }
  }
  const auto [on_host, on_gpus] = SplitByPlace(model_, proven);
  if (!on_host.empty()) EMA_RETURN_IF_ERROR(LendOnHost(on_host));
  EMA_RETURN_IF_ERROR(LendOnGpus(on_gpus));
  if (const size_t lent = std::count_if(proven.begin(), proven.end(),
                                        [&](size_t tensor) { return records_[tensor].lent; })) {
    notify_(Notice::Kind::kInfo, absl::StrCat("lending ", lent, " tensors from now on"));
  }
  return absl::OkStatus();
}

absl::Status Lending::LendOnGpus(const std::vector<size_t>& tensors) {
  std::vector<size_t> refused;
  absl::Status why_not;
  for (const size_t tensor : tensors) {
    const Weight& weight = model_.weight(tensor);
    const absl::StatusOr<Route> route =
        reach_.gpus.contains(weight.gpu) ? exports_.Lend(tensor) : Route{Route::Kind::kLendToCopy};
    if (absl::IsCancelled(route.status())) return route.status();
    Record& record = records_[tensor];
    if (route.ok()) {
      record.lent = true;
      record.gpu_address = weight.data;
      record.gpu_route = *route;
    } else {
      record.stays_copied = kUnexportable;
      refused.push_back(tensor);
      why_not.Update(route.status());
    }
  }
  TellCopied(Notice::Kind::kSlowPath, refused, absl::StrCat(": ", why_not.message()));
  return absl::OkStatus();
}

absl::Status Lending::LendOnHost(const std::vector<size_t>& tensors) {
  std::vector<size_t> to_move = tensors;
  std::erase_if(to_move, [&](size_t tensor) { return BlockHolding(tensor) != nullptr; });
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
  for (const size_t tensor : tensors) {
    records_[tensor].lent = BlockHolding(tensor) != nullptr;
    if (records_[tensor].lent) {
      // Only now, or the weights would be in memory twice.
      BlockHolding(tensor)->mapping().TakeHugePages();
      continue;
    }
    NoteMoved(tensor);  // What shares it may be gone after another trial.
    if (records_[tensor].stays_copied != nullptr) refused.push_back(tensor);
  }
  TellCopied(Notice::Kind::kInfo, refused, ": " + why_not);
  return absl::OkStatus();
}

absl::Status Lending::ReleaseUnusedBlocks() {
  std::set<const LentBlock*> used;
  for (size_t i = 0; i < records_.size(); ++i) {
    if (records_[i].lent && records_[i].gpu_address == nullptr) used.insert(BlockHolding(i));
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
  return retrials_.Begin(plan_->lent);
}

void Lending::CancelTrial() {
  trial_slot_.reset();
  retrials_.Cancel();
}

absl::StatusOr<bool> Lending::NoteUnseenWrites() {
  EMA_ASSIGN_OR_RETURN(const std::vector<size_t> written, retrials_.TakeChanged());
  if (written.empty()) return false;
  for (const size_t tensor : written) records_[tensor].stays_copied = kWritten;
  plan_is_stale_ = true;
  notify_(Notice::Kind::kWarning,
          absl::StrCat("something wrote to ", TensorsText(model_.manifest(), written),
                       " between a push and the fence, in a way that PyTorch does not count, such "
                       "as through .data. Recent steps may have mixed those writes into the "
                       "average; from now on such a tensor is copied instead of lent"));
  return true;
}

absl::StatusOr<bool> Lending::JudgeRetrial() {
  EMA_RETURN_IF_ERROR(NoteUnseenWrites().status());
  EMA_RETURN_IF_ERROR(retrials_.End());
  return NoteUnseenWrites();
}

absl::StatusOr<std::vector<size_t>> Lending::Disturbed() {
  EMA_ASSIGN_OR_RETURN(const std::vector<Stamp> now, model_.Stamps(plan_->lent));
  std::vector<size_t> disturbed;
  for (size_t i = 0; i < now.size(); ++i) {
    if (now[i] == stamps_[i]) continue;
    const size_t tensor = disturbed.emplace_back(plan_->lent[i]);
    NoteMoved(tensor);
    if (now[i].address == stamps_[i].address) records_[tensor].stays_copied = kWritten;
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
  std::erase_if(judged, [&](size_t tensor) {
    return !IsCandidate(tensor) || !plan_->CanCompare(model_, tensor);
  });
  const auto [on_host, on_gpus] = SplitByPlace(model_, judged);
  EMA_ASSIGN_OR_RETURN(std::vector<size_t> changed, copier_.Changed(*plan_, on_gpus, *slot));
  for (const size_t tensor : plan_->Changed(model_, on_host, *slot, pool_)) {
    changed.push_back(tensor);
  }
  for (const size_t tensor : judged) plan_is_stale_ |= ++records_[tensor].passed_trials >= kTrials;
  for (const size_t tensor : changed) records_[tensor].stays_copied = kWritten;
  plan_is_stale_ |= !changed.empty();
  TellCopied(Notice::Kind::kInfo, changed, ": there was a write between a push and the fence");
  return absl::OkStatus();
}

absl::Status Lending::Close() {
  trial_slot_.reset();
  plan_.reset();
  records_.clear();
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
