#include "client/cpp/tracker/constants.h"

#include <algorithm>
#include <span>
#include <utility>

#include "common/base/hash.h"
#include "common/base/status.h"

namespace ema {
namespace {

// A quantized base has over a thousand constants, whose stamps would cost more than all the rest of
// a push. So they take turns, and a warning may come a few pushes after the write.
constexpr size_t kStampsAtOnce = 256;
// Most writes are to all of a tensor, so its head shows them. A reading of this many heads and this
// much of the rest costs about what a push does, and so only a few pushes have one.
constexpr int64_t kHeadBytes = int64_t{1} << 10;
constexpr size_t kHeadsAtOnce = 128;
constexpr int64_t kTailBytes = int64_t{1} << 20;
constexpr int64_t kPushesPerReading = 8;
// Of a reading that is waited for. For a GPU it takes this much page-locked memory, which is then
// enough for every later reading.
constexpr int64_t kBatchBytes = int64_t{4} << 20;

}  // namespace

Constants::Constants(const TrackedModel& model, Notify notify)
    : model_(model), notify_(std::move(notify)), sampler_(model) {}

void Constants::Restart() {
  learnt_ = false;
  expected_.clear();
}

std::vector<Constants::Block> Constants::BlocksOf(size_t tensor) const {
  const int64_t bytes = model_.manifest()[tensor].bytes();
  std::vector<Block> blocks;
  for (int64_t offset = 0; offset < bytes; offset += blocks.back().bytes) {
    blocks.push_back(
        {tensor, offset, std::min(offset == 0 ? kHeadBytes : kTailBytes, bytes - offset)});
  }
  return blocks;
}

void Constants::Expect(const Snapshot& stored) {
  for (size_t i = 0; i < model_.manifest().size(); ++i) {
    const TensorSpec& tensor = model_.manifest()[i];
    const SnapshotTensor* found = tensor.rule == Rule::kOnce ? stored.Find(tensor.name) : nullptr;
    if (found == nullptr || !CheckSameType(found->spec, tensor).ok()) continue;
    for (Block& block : expected_[i] = BlocksOf(i)) {
      block.hash = XXH3_64bits(found->data + block.offset, block.bytes);
    }
  }
}

absl::Status Constants::Learn() {
  tensors_.clear();
  heads_.clear();
  tails_.clear();
  reading_.clear();
  written_.clear();
  strides_.assign(model_.manifest().size(), {});
  for (size_t i = 0; i < model_.manifest().size(); ++i) {
    if (!IsWatched(i)) continue;
    tensors_.push_back(i);
    strides_[i] = model_.weight(i).strides;
    // A library may pack a quantized weight anew, with the same values.
    if (model_.weight(i).role == Role::kQuantized) continue;
    const bool is_known = expected_.contains(i) && strides_[i].empty();
    for (const Block& block : is_known ? expected_[i] : BlocksOf(i)) {
      (block.offset == 0 ? heads_ : tails_).push_back(block);
    }
  }
  EMA_ASSIGN_OR_RETURN(stamps_, model_.Stamps(tensors_));
  EMA_RETURN_IF_ERROR(ReadAll());
  learnt_ = true;
  expected_.clear();
  return absl::OkStatus();
}

bool Constants::IsWatched(size_t tensor) const {
  return model_.manifest()[tensor].rule == Rule::kOnce && !written_.contains(tensor);
}

absl::StatusOr<bool> Constants::NextStampsHaveChanged() {
  const size_t first = next_tensor_ < tensors_.size() ? next_tensor_ : 0;
  next_tensor_ = std::min(first + kStampsAtOnce, tensors_.size());
  const std::span<const size_t> turn = std::span(tensors_).subspan(first, next_tensor_ - first);
  EMA_ASSIGN_OR_RETURN(const std::vector<Stamp> now, model_.Stamps({turn.begin(), turn.end()}));
  for (size_t i = 0; i < turn.size(); ++i) {
    if (now[i].version != stamps_[first + i].version && IsWatched(turn[i])) return true;
  }
  return false;
}

// Loading a checkpoint writes the values that they have, so the bytes decide where they can.
absl::Status Constants::JudgeStamps() {
  EMA_ASSIGN_OR_RETURN(std::vector<Stamp> now, model_.Stamps(tensors_));
  for (size_t i = 0; i < now.size(); ++i) {
    const size_t tensor = tensors_[i];
    if (now[i].version == stamps_[i].version || !IsWatched(tensor)) continue;
    const auto head = std::ranges::equal_range(heads_, tensor, {}, &Block::tensor);
    if (head.empty() || !head.front().hash || !Stretch::CanBeOf(model_, tensor) ||
        model_.weight(tensor).strides != strides_[tensor]) {
      written_.insert(untold_.emplace_back(tensor));
    }
  }
  EMA_RETURN_IF_ERROR(ReadAll());
  stamps_ = std::move(now);
  return absl::OkStatus();
}

void Constants::Choose(Block& block) {
  if (!IsWatched(block.tensor) || !Stretch::CanBeOf(model_, block.tensor)) return;
  if (const std::vector<int64_t>& now = model_.weight(block.tensor).strides;
      now != strides_[block.tensor]) {  // The same values now lie in another order.
    strides_[block.tensor] = now;
    for (std::vector<Block>* blocks : {&heads_, &tails_}) {
      for (Block& one : std::ranges::equal_range(*blocks, block.tensor, {}, &Block::tensor)) {
        one.hash.reset();
      }
    }
  }
  reading_.push_back(&block);
}

absl::Status Constants::StartReading() {
  std::vector<Stretch> stretches(reading_.size());
  std::ranges::transform(reading_, stretches.begin(), [&](const Block* block) {
    return Stretch::Of(model_, block->tensor, block->offset, block->bytes);
  });
  absl::Status started = sampler_.Start(stretches);
  if (!started.ok()) reading_.clear();
  return started;
}

void Constants::JudgeReading() {
  const std::vector<uint64_t>& hashes = sampler_.Hashes();
  for (size_t i = 0; i < reading_.size(); ++i) {
    Block& block = *reading_[i];
    if (block.hash.value_or(hashes[i]) != hashes[i] && IsWatched(block.tensor)) {
      written_.insert(untold_.emplace_back(block.tensor));
    }
    block.hash = hashes[i];
  }
  reading_.clear();
}

absl::Status Constants::ReadAll() {
  reading_.clear();
  const size_t count = heads_.size() + tails_.size();
  for (size_t next = 0; next < count;) {
    for (int64_t bytes = 0; bytes < kBatchBytes && next < count; ++next) {
      Block& block = next < heads_.size() ? heads_[next] : tails_[next - heads_.size()];
      Choose(block);
      bytes += block.bytes;
    }
    EMA_RETURN_IF_ERROR(StartReading());
    EMA_RETURN_IF_ERROR(sampler_.Wait());
    JudgeReading();
  }
  return absl::OkStatus();
}

absl::Status Constants::CheckSome() {
  if (!learnt_) {
    EMA_RETURN_IF_ERROR(Learn());
    Warn("the average that it goes on from has other values than the model for the frozen ",
         ", and snapshots keep those; load the model's weights as well, or call refresh() to store "
         "the present ones");
    return absl::OkStatus();
  }
  if (!any()) return absl::OkStatus();
  EMA_ASSIGN_OR_RETURN(const bool were_written, NextStampsHaveChanged());
  if (were_written) EMA_RETURN_IF_ERROR(JudgeStamps());
  if (++checks_ % kPushesPerReading == 0 && reading_.empty()) {
    for (size_t i = 0; i < std::min(kHeadsAtOnce, heads_.size()); ++i) {
      Choose(heads_[next_head_++ % heads_.size()]);
    }
    int64_t bytes = 0;
    for (size_t i = 0; i < std::min(kHeadsAtOnce, tails_.size()) && bytes < kTailBytes; ++i) {
      Block& tail = tails_[next_tail_++ % tails_.size()];
      Choose(tail);
      bytes += tail.bytes;
    }
    EMA_RETURN_IF_ERROR(StartReading());
  }
  if (!reading_.empty()) {
    EMA_ASSIGN_OR_RETURN(const bool done, sampler_.IsDone());
    if (done) JudgeReading();
  }
  WarnOfWrites();
  return absl::OkStatus();
}

absl::Status Constants::CheckAll() {
  if (!any()) return absl::OkStatus();
  EMA_RETURN_IF_ERROR(ReadAll());
  WarnOfWrites();
  return absl::OkStatus();
}

absl::StatusOr<std::vector<size_t>> Constants::FindWritten() {
  EMA_RETURN_IF_ERROR(learnt_ ? JudgeStamps() : Learn());
  untold_.clear();
  return std::vector(written_.begin(), written_.end());
}

void Constants::Warn(const char* before, const char* after) {
  if (untold_.empty()) return;
  std::ranges::sort(untold_);
  notify_(Notice::Kind::kWarning,
          absl::StrCat(before, TensorsText(model_.manifest(), std::exchange(untold_, {})), after));
}

void Constants::WarnOfWrites() {
  Warn("something wrote to the frozen ",
       ", but snapshots keep the value from registration; refresh() stores the present one, and "
       "frozen=\"copy\" or \"average\" follows every write");
}

}  // namespace ema
