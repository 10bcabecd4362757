// Decides which tensors are lent, and checks that their loans were undisturbed.

#ifndef EMA_CLIENT_CPP_LENDING_H_
#define EMA_CLIENT_CPP_LENDING_H_

#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/capture.h"

namespace ema {

// A large, fenced tensor is on trial at first: it is copied at each push, and compared with that
// copy at the fence. Once it has passed a few trials it is moved to shared memory and lent. One
// that is written in between stays copied; one that is moved gets one more trial. For one thread.
class Lending {
 public:
  // `model` and `pool` outlive it.
  Lending(TrackedModel& model, ThreadPool& pool, Notify notify);

  // The plan for the next push, after the model's Refresh and with no loan open. Unless
  // `may_lend`, it copies everything.
  absl::StatusOr<std::shared_ptr<const CapturePlan>> Plan(bool may_lend);

  // Call it when the last plan has been staged into `slot`.
  absl::Status Begin(std::shared_ptr<const Slot> slot);

  // Those of the last plan's lent tensors that were written, moved or replaced since Begin.
  absl::StatusOr<std::vector<size_t>> Disturbed();

  // At a fence: judges the tensors that are on trial, if there has been a push since the last one.
  absl::Status JudgeTrial();
  void CancelTrial() { trial_slot_.reset(); }

  // Moves all weights back to private memory. No loan is open.
  absl::Status Close();

 private:
  struct Record {
    int passed_trials = 0;
    bool was_moved = false;
    bool stays_copied = false;
    bool lent = false;
  };

  bool IsCandidate(size_t tensor) const;
  const LentBlock* BlockHolding(size_t tensor) const;
  void NoteMoved(size_t tensor);
  absl::Status LendProven();
  absl::Status ReleaseUnusedBlocks();

  TrackedModel& model_;
  ThreadPool& pool_;
  Notify notify_;
  std::vector<Record> records_;
  std::map<const std::byte*, std::shared_ptr<LentBlock>> blocks_;  // By address.

  std::shared_ptr<const CapturePlan> plan_;
  bool plan_is_stale_ = true;
  uint64_t plan_generation_ = 0;
  std::vector<size_t> on_trial_;
  std::shared_ptr<const Slot> trial_slot_;
  std::vector<Stamp> stamps_;
};

}  // namespace ema

#endif  // EMA_CLIENT_CPP_LENDING_H_
