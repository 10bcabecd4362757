#ifndef EMA_CLIENT_CPP_TRACKER_LIVE_TRACKER_H_
#define EMA_CLIENT_CPP_TRACKER_LIVE_TRACKER_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "client/cpp/capture/wait_meter.h"
#include "client/cpp/lending/lending.h"
#include "client/cpp/session/sender.h"
#include "client/cpp/tracker/constants.h"
#include "client/cpp/tracker/summed_weights.h"
#include "common/base/stopwatch.h"
#include "ema/tracker.h"

namespace ema {

// Sends notices where `options` says, with the model's name before them.
Notify NotifyFor(const TrackerOptions& options);

// A tracker's steps, slots and loans. The methods are those of Tracker, for one thread, and none
// may be called after Close.
class LiveTracker {
 public:
  LiveTracker(TrackerOptions options, Client client, TrackedModel model);

  int64_t step() const { return last_step_; }
  int64_t samples() const { return last_samples_; }
  const Manifest& manifest() const { return model_.manifest(); }

  // Call it first.
  absl::Status Register();

  absl::Status Push(const PushOptions& push, const std::vector<TensorDelta>* deltas);
  absl::Status Fence();
  absl::Status EndLoan();
  absl::Status EndIdleLoan();
  absl::Status Wait();
  absl::StatusOr<Snapshot> GetSnapshot(const std::string& track);
  absl::StatusOr<TrackerState> SaveState();
  absl::Status CheckFrozen();

  // These two are in reload.cc, as are the private methods from Reload to SettleDoubt.
  absl::Status LoadState(const TrackerState& state);
  absl::StatusOr<std::vector<std::string>> Refresh();

  // As Wait, but a failure that the trainer has been told of is not raised again.
  absl::Status WaitAtEnd();
  absl::Status EndRun(bool failed);
  absl::Status Close(bool failed);

  WaitMeter& meter() { return meter_; }

 private:
  struct Loan {
    std::shared_ptr<const Slot> slot;  // It holds the word.
    std::shared_ptr<const CapturePlan> plan;
    CommitWord word;
    int64_t step;
    // What side streams read. An allocator that unmaps memory waits only for streams that it knows.
    std::shared_ptr<const void> held;
    std::optional<Stopwatch> read_since;
  };

  struct UsedSlot {
    std::shared_ptr<const Slot> slot;
    uint64_t job = 0;
  };

  // A registration that takes the place of this tracker's own.
  struct Load {
    uint64_t call_id;
    std::string run_id;
    std::optional<Manifest> manifest;  // If it is another than the model's.
  };

  // `initial` is for `model`, which is the tracker's own or one that was rebuilt from it.
  absl::Status Reload(InitialState& initial, const TrackedModel& model);
  absl::Status TakeRun(std::unique_ptr<Session> session, const std::optional<Manifest>& manifest);
  absl::Status TakeManifest(const Manifest& manifest);
  absl::StatusOr<bool> HasTakenEffect(const Load& load);
  // If a load was cut short, finds out which run the daemon has, and goes on with that one.
  absl::Status SettleDoubt();

  // Of a run that was taken over.
  absl::Status ExpectStoredConstants();

  bool InOutage() const;
  // During an outage, so that a call does not fail if a daemon came back a moment ago.
  absl::Status AwaitDaemonThatIsBack() const;
  absl::Status Finish(bool failed);
  // At the end of a run that is in an outage: tells which steps go with the daemon.
  absl::Status ReportLoss();

  absl::StatusOr<PushJob> JobFor(const PushOptions& push);
  absl::Status Capture(PushJob job);
  absl::Status CaptureSum(PushJob job, const std::vector<TensorDelta>& deltas, bool due);
  // What every capture begins with.
  absl::Status LookAtModel();

  // Gives the job its plan, and a slot that no pending job uses.
  absl::Status PlanCapture(PushJob& job);
  absl::Status TakeSlot(PushJob& job);

  // The sender enforces the timeout, and ends every wait on it when that passes.
  absl::Status AwaitSender(absl::FunctionRef<bool()> wait_a_slice) const;

  // Makes sure that no later write can disturb the loan, and then confirms or revokes it.
  absl::Status SettleLoan();
  absl::Status Drain();

  // After a call of the trainer's own that ended with `outcome`: has the sender claim the run again
  // if need be, and says whether it has done that since it counted `reconnections`.
  absl::StatusOr<bool> HasReconnected(const absl::Status& outcome, uint64_t reconnections);

  // Passes on what the sender has to say.
  absl::Status Collect();

  // What a failure of the daemon means for the trainer.
  absl::Status Judge(const absl::Status& failure) const;

  const TrackerOptions options_;
  const Notify notify_;
  const Client client_;
  TrackedModel model_;
  ThreadPool pool_;
  WaitMeter meter_;
  GpuCopier copier_;
  Constants constants_;
  // Never empty. They are made anew for another manifest.
  std::optional<Lending> lending_;
  std::optional<SummedWeights> sum_;
  std::vector<UsedSlot> slots_;
  std::unique_ptr<Sender> sender_;  // Null while `unregistered_` holds an error.
  std::optional<Loan> loan_;
  std::optional<Load> doubt_;  // One that was cut short.
  absl::Status unregistered_;  // Why a LoadState has to come first, if one has.
  absl::Status lasting_failure_;
  int64_t last_step_ = 0;
  int64_t last_samples_ = 0;
  uint64_t last_job_ = 0;
  int64_t loads_ = 0;
  bool needs_step_ = false;
  bool warned_of_step_zero_ = false;
  bool warned_of_pinning_ = false;
};

}  // namespace ema

#endif  // EMA_CLIENT_CPP_TRACKER_LIVE_TRACKER_H_
