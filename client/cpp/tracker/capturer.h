// Takes a push's weights, by copy or by loan, and ends the loan at the fence.

#ifndef EMA_CLIENT_CPP_TRACKER_CAPTURER_H_
#define EMA_CLIENT_CPP_TRACKER_CAPTURER_H_

#include <memory>
#include <optional>
#include <vector>

#include "client/cpp/lending/lending.h"
#include "client/cpp/tracker/summed_weights.h"
#include "client/cpp/tracker/trainer_run.h"
#include "common/base/stopwatch.h"

namespace ema {

// It has the slots, and at most one loan that awaits its verdict. For one thread.
class Capturer {
 public:
  // `model` and `options` outlive it.
  Capturer(TrackedModel& model, const TrackerOptions& options, Notify notify);

  SummedWeights& sum() { return *sum_; }

  // Settles the last loan and refreshes the model. Call it before either of the next two.
  absl::Status LookAtModel();
  // Submits a job, unless the run drops them.
  absl::Status Capture(const PushHeader& header, TrainerRun& run);
  // Submits the sum as it is.
  void SubmitSum(const PushHeader& header, TrainerRun& run);

  // As Tracker's.
  absl::Status Fence();
  absl::Status EndLoan();
  absl::Status EndIdleLoan();
  // As EndLoan, but a first trial goes on until the fence.
  absl::Status EndLoanForWait();
  // Where the source can no longer be asked whether the loan was disturbed.
  void RevokeLoan() const {
    if (open_) open_->loan.Revoke();
  }

  // Moves all weights back, and has the model take over `manifest`. No loan is open.
  absl::Status ReplaceManifest(const Manifest& manifest);
  // Moves all weights back. Call it last, when the run has gone.
  absl::Status Close();

 private:
  struct OpenLoan {
    Loan loan;
    std::shared_ptr<const CapturePlan> plan;
    int64_t step;
    bool is_read_in_place;  // By a shadow on a GPU.
    // What side streams read. An allocator that unmaps memory waits only for streams that it knows.
    std::shared_ptr<const void> allocations;
    std::optional<Stopwatch> read_since;
  };

  // One that no pending job uses.
  absl::StatusOr<std::shared_ptr<const Slot>> TakeSlot(const SlotSize& size, JobQueue& queue);
  Loan::Reader ReaderOf(const CapturePlan& plan) const;
  // Makes sure that no later write can disturb the loan, and then confirms or revokes it.
  absl::Status SettleLoan();

  TrackedModel& model_;
  const TrackerOptions& options_;
  const Notify notify_;
  const Patience forever_{kForever, options_.client.check_interrupt};  // The sender has a timeout.
  ThreadPool pool_{options_.threads};
  GpuCopier copier_{model_};
  // Never empty. They are made anew for another manifest.
  std::optional<Lending> lending_{std::in_place, model_, pool_, copier_, notify_};
  std::optional<SummedWeights> sum_{std::in_place, model_, copier_, notify_};
  std::vector<std::shared_ptr<const Slot>> slots_;  // The one that was used last is last.
  std::optional<OpenLoan> open_;
  uint32_t last_ticket_ = 0;
  bool warned_of_page_lock_ = false;
};

}  // namespace ema

#endif  // EMA_CLIENT_CPP_TRACKER_CAPTURER_H_
