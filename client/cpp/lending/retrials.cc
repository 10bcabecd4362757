#include "client/cpp/lending/retrials.h"

#include <algorithm>

#include "common/base/status.h"

namespace ema {
namespace {

constexpr int64_t kLongestInterval = 1000;
// It is read twice, which takes a few milliseconds, and for a GPU twice this much page-locked
// memory.
constexpr int64_t kSampleBytes = int64_t{16} << 20;
// A shorter stretch would cost as much to read.
constexpr int64_t kLeastStretchBytes = int64_t{16} << 10;

}  // namespace

// Every tensor gets a share, since most writes are to all of a tensor. The shares move on from one
// trial to the next.
void Retrials::ChooseSample(const std::vector<size_t>& lent) {
  int64_t total = 0;
  for (const size_t tensor : lent) total += model_.manifest()[tensor].bytes();
  const int64_t share =
      total <= kSampleBytes ? total : std::max(kSampleBytes / std::ssize(lent), kLeastStretchBytes);
  sample_.clear();
  int64_t room = kSampleBytes;
  for (size_t i = 0; i < lent.size(); ++i, ++next_tensor_) {
    const size_t tensor = lent[next_tensor_ % lent.size()];
    if (!Stretch::CanBeOf(model_, tensor)) continue;
    const int64_t shares = (model_.manifest()[tensor].bytes() + share - 1) / share;
    const Stretch stretch = Stretch::Of(model_, tensor, trials_ % shares * share, share);
    room -= stretch.bytes;
    if (room < 0) break;
    sample_.push_back(stretch);
  }
}

absl::StatusOr<std::vector<Stamp>> Retrials::Stamps() const {
  std::vector<size_t> tensors(sample_.size());
  std::ranges::transform(sample_, tensors.begin(), &Stretch::tensor);
  return model_.Stamps(tensors);
}

absl::Status Retrials::Begin(const std::vector<size_t>& lent) {
  Cancel();
  if (++pushes_ < interval_ || state_ == State::kEnded) return absl::OkStatus();
  pushes_ = 0;
  interval_ = std::min(2 * interval_, kLongestInterval);
  ChooseSample(lent);
  ++trials_;
  EMA_ASSIGN_OR_RETURN(stamps_, Stamps());
  EMA_RETURN_IF_ERROR(at_fence_.Reserve(sample_));
  EMA_RETURN_IF_ERROR(at_push_.Start(sample_));
  state_ = State::kBegun;
  return absl::OkStatus();
}

absl::Status Retrials::End() {
  if (state_ != State::kBegun) return absl::OkStatus();
  state_ = State::kIdle;
  // What has moved may have been freed, and any other stamp is for the loan's own check to judge.
  EMA_ASSIGN_OR_RETURN(const std::vector<Stamp> now, Stamps());
  if (now != stamps_) return absl::OkStatus();
  EMA_RETURN_IF_ERROR(at_fence_.Start(sample_));
  state_ = State::kEnded;
  return absl::OkStatus();
}

void Retrials::Cancel() {
  if (state_ == State::kBegun) state_ = State::kIdle;
}

absl::StatusOr<std::vector<size_t>> Retrials::TakeChanged() {
  std::vector<size_t> changed;
  if (state_ != State::kEnded) return changed;
  for (const Sampler* reading : {&at_push_, &at_fence_}) {
    EMA_ASSIGN_OR_RETURN(const bool done, reading->IsDone());
    if (!done) return changed;
  }
  state_ = State::kIdle;
  const std::vector<uint64_t>& before = at_push_.Hashes();
  const std::vector<uint64_t>& after = at_fence_.Hashes();
  for (size_t i = 0; i < sample_.size(); ++i) {
    if (before[i] != after[i]) changed.push_back(sample_[i].tensor);
  }
  std::ranges::sort(changed);
  // Whatever wrote to these may soon write to others.
  if (!changed.empty()) interval_ = kFirstInterval;
  return changed;
}

}  // namespace ema
