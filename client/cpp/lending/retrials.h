// The trials that recur once tensors are lent.

#ifndef EMA_CLIENT_CPP_LENDING_RETRIALS_H_
#define EMA_CLIENT_CPP_LENDING_RETRIALS_H_

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/capture/sampler.h"

namespace ema {

// At pushes that lie further and further apart, it reads a part of each lent tensor, and the same
// parts again at the fence. Nothing here waits for a GPU. For one thread.
class Retrials {
 public:
  // `model` outlives it.
  explicit Retrials(const TrackedModel& model) : model_(model), at_push_(model), at_fence_(model) {}

  // Call it at each push that lends, after the model's Refresh.
  absl::Status Begin(const std::vector<size_t>& lent);

  // Call one of these when the weights may be written again: the first at a fence.
  absl::Status End();
  void Cancel();

  // The tensors that a trial has found changed though their stamps were not, each trial's once.
  absl::StatusOr<std::vector<size_t>> TakeChanged();

 private:
  enum class State : uint8_t { kIdle, kBegun, kEnded };
  static constexpr int64_t kFirstInterval = 4;

  void ChooseSample(const std::vector<size_t>& lent);
  absl::StatusOr<std::vector<Stamp>> Stamps() const;

  const TrackedModel& model_;
  Sampler at_push_;
  Sampler at_fence_;
  State state_ = State::kIdle;
  int64_t interval_ = kFirstInterval;
  int64_t pushes_ = 0;  // Since the last trial began.
  int64_t trials_ = 0;
  size_t next_tensor_ = 0;
  std::vector<Stretch> sample_;
  std::vector<Stamp> stamps_;  // For each stretch.
};

}  // namespace ema

#endif  // EMA_CLIENT_CPP_LENDING_RETRIALS_H_
