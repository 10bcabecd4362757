// Takes a push's weights, by copy or by loan, and ends the loan at the fence.

#ifndef EMA_CLIENT_CPP_TRACKER_CAPTURER_H_
#define EMA_CLIENT_CPP_TRACKER_CAPTURER_H_

#include <future>
#include <memory>
#include <optional>

#include "client/cpp/lending/lending.h"
#include "client/cpp/tracker/slots.h"
#include "client/cpp/tracker/summed_weights.h"
#include "client/cpp/tracker/trainer_run.h"
#include "common/base/stopwatch.h"

namespace ema {

// It has the slots, and at most one loan that awaits its verdict. For one thread.
class Capturer {
 public:
  // What it is given by reference outlives it.
  Capturer(TrackedModel& model, const TrackerOptions& options, Notify notify, LongWait& long_wait);

  ThreadPool& pool() { return pool_; }
  SummedWeights& sum() { return *sum_; }
  absl::StatusOr<std::shared_ptr<const Mapping>> BorrowSlot() { return slots_.Borrow(); }

  // Settles the last loan and refreshes the model. Call it before either of the next two.
  absl::Status LookAtModel();
  // Submits a job, unless the run drops them.
  absl::Status Capture(const PushHeader& header, TrainerRun& run, const Casts& casts);
  // Submits the sum as it is.
  void SubmitSum(const PushHeader& header, TrainerRun& run, const Casts& casts);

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
    bool is_read_in_place;               // By a shadow on a GPU.
    std::shared_future<bool> permitted;  // For side streams.
    // What side streams read. An allocator that unmaps memory waits only for streams that it knows.
    std::shared_ptr<const void> allocations;
    std::optional<Stopwatch> read_since;
  };

  Loan::Reader ReaderOf(const CapturePlan& plan) const;
  // Until nothing is left to read the live weights, but for side streams whose copies are issued.
  absl::Status AwaitRead(const OpenLoan& open);
  // Makes sure that no later write can disturb the loan, and then confirms or revokes it.
  absl::Status SettleLoan();

  TrackedModel& model_;
  const TrackerOptions& options_;
  const Notify notify_;
  LongWait& long_wait_;
  ThreadPool pool_{options_.threads};
  GpuCopier copier_{model_};
  // Never empty. They are made anew for another manifest.
  std::optional<Lending> lending_{std::in_place, model_, pool_, copier_, notify_};
  std::optional<SummedWeights> sum_{std::in_place, model_, copier_, notify_};
  Slots slots_{long_wait_, notify_};
  std::optional<OpenLoan> open_;
  uint32_t last_ticket_ = 0;
};

}  // namespace ema

#endif  // EMA_CLIENT_CPP_TRACKER_CAPTURER_H_
