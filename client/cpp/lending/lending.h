// Decides which tensors are lent, and checks that their loans were undisturbed.

#ifndef EMA_CLIENT_CPP_LENDING_LENDING_H_
#define EMA_CLIENT_CPP_LENDING_LENDING_H_

#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/capture/capture_plan.h"
#include "client/cpp/capture/gpu_copier.h"
#include "client/cpp/lending/gpu_exports.h"
#include "client/cpp/lending/lent_block.h"
#include "client/cpp/lending/retrials.h"

namespace ema {

// A large, fenced tensor is on trial at first: it is copied at each push, and compared with that
// copy at the fence. Once it has passed a few trials it is lent: on the host from shared memory,
// and on a GPU where it lies, to the daemon if that can reach it and otherwise to a side stream.
// One that is written in between stays copied; one that is moved gets one more trial. Trials of
// a sample recur for as long as tensors are lent. For one thread.
class Lending {
 public:
  // `model`, `pool` and `copier` outlive it.
  Lending(TrackedModel& model, ThreadPool& pool, GpuCopier& copier, Notify notify);

  // The plan for the next push, after the model's Refresh and with no loan open.
  absl::StatusOr<std::shared_ptr<const CapturePlan>> Plan(const Reach& reach);

  // Whether that plan will move weights to shared memory, and so need less of a slot.
  bool IsAboutToMove() const;

  // Both hold for all later plans.
  void StopLendingOnGpus(const std::string& why);
  void StopStagingOnGpus(const std::string& why);

  // Call it when the last plan has been staged into `slot`.
  absl::Status Begin(std::shared_ptr<const Slot> slot);

  // Those of the last plan's lent tensors that were written, moved or replaced since Begin.
  absl::StatusOr<std::vector<size_t>> Disturbed();

  // At a fence: judges the tensors that are on trial, if there has been a push since the last one.
  absl::Status JudgeTrial();
  void CancelTrial();

  // At a fence, before the loan is settled. Returns whether the trial that this fence ends has
  // found a write. On a GPU that is mostly known only at a later call.
  absl::StatusOr<bool> JudgeRetrial();
  void CancelRetrial() { retrials_.Cancel(); }

  // Moves all weights back to private memory. No loan is open.
  absl::Status Close();

 private:
  struct Record {
    int passed_trials = 0;
    bool was_moved = false;
    const char* stays_copied = nullptr;  // Why, if it does.
    bool lent = false;
    // While it is lent on a GPU:
    const std::byte* gpu_address = nullptr;
    Route gpu_route;
  };

  // Null for a tensor that is lent, or will be once it has passed its trials.
  const char* WhyCopied(size_t tensor) const;
  bool IsCandidate(size_t tensor) const;
  // For ModelStats::not_lent.
  std::string DescribeCopies(int64_t all_bytes) const;
  const LentBlock* BlockHolding(size_t tensor) const;
  bool HasMoved(size_t tensor) const;
  Route RouteOf(size_t tensor) const;
  void NoteMoved(size_t tensor);
  // Says that these tensors, if there are any, are copied instead of lent. `why` follows that.
  void TellCopied(Notice::Kind kind, const std::vector<size_t>& tensors, absl::string_view why);
  void RuleOutUnexportable();
  absl::Status LendProven();
  absl::Status LendOnHost(const std::vector<size_t>& tensors);
  absl::Status LendOnGpus(const std::vector<size_t>& tensors);
  absl::Status ReleaseUnusedBlocks();
  // Returns whether there were any.
  absl::StatusOr<bool> NoteUnseenWrites();

  TrackedModel& model_;
  ThreadPool& pool_;
  GpuCopier& copier_;
  GpuExports exports_;
  Retrials retrials_;
  Notify notify_;
  Reach reach_;
  bool lends_on_gpus_ = true;
  bool stages_on_gpus_ = true;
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

#endif  // EMA_CLIENT_CPP_LENDING_LENDING_H_
