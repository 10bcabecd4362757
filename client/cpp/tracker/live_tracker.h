#ifndef EMA_CLIENT_CPP_TRACKER_LIVE_TRACKER_H_
#define EMA_CLIENT_CPP_TRACKER_LIVE_TRACKER_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "client/cpp/capture/wait_meter.h"
#include "client/cpp/tracker/capturer.h"
#include "client/cpp/tracker/constants.h"
#include "client/cpp/tracker/teaching.h"
#include "client/cpp/tracker/trainer_run.h"
#include "ema/tracker.h"

namespace ema {

// Sends notices where `options` says, with the model's name before them.
Notify NotifyFor(const TrackerOptions& options);

// Joins a model to its present run, and puts one run in the place of another. The methods are those
// of Tracker, for one thread, and none may be called after Close.
class LiveTracker {
 public:
  LiveTracker(TrackerOptions options, Client client, TrackedModel model)
      : options_(std::move(options)), client_(std::move(client)), model_(std::move(model)) {}

  Position pushed() const { return run_ ? run_->pushed() : Position(); }
  const Manifest& manifest() const { return model_.manifest(); }
  Capturer& capturer() { return capturer_; }
  WaitMeter& meter() { return meter_; }

  // Call it first.
  absl::Status Register();

  absl::Status Push(const PushOptions& push, const std::vector<TensorDelta>* deltas);
  absl::Status Wait();
  absl::StatusOr<Snapshot> GetSnapshot(const std::string& track);
  absl::StatusOr<TrackerState> SaveState();
  absl::Status CheckFrozen();
  absl::StatusOr<std::shared_ptr<const Mapping>> BorrowSlot();
  absl::Status LoadState(const TrackerState& state);
  absl::StatusOr<std::vector<std::string>> Refresh();
  absl::Status Teach(const std::shared_ptr<WeightSource>& teacher, const TeachOptions& options);
  void StopTeaching(const WeightSource& teacher) { teaching_.Remove(teacher); }

  // As Wait, but a failure that the trainer has been told of is not raised again.
  absl::Status WaitAtEnd();
  absl::Status EndRun(bool failed);
  absl::Status Close(bool failed);

 private:
  // A registration that takes the place of this tracker's own.
  struct Load {
    uint64_t call_id;
    std::string run_id;
    std::optional<Manifest> manifest;  // If it is another than the model's.
  };

  // `initial` is for `model`, which is the tracker's own or one that was rebuilt from it.
  absl::Status Reload(InitialState& initial, const TrackedModel& model);
  absl::Status TakeRun(std::unique_ptr<Session> session, const std::optional<Manifest>& manifest);
  absl::StatusOr<bool> HasTakenEffect(const Load& load);
  // If a load was cut short, finds out which run the daemon has, and goes on with that one.
  absl::Status SettleDoubt();
  // If the first push after a resume is not ahead, but follows on from a checkpoint of the shard,
  // goes on from that.
  absl::Status GoBackFor(const PushOptions& push);
  // Of a run that was taken over.
  absl::Status ExpectStoredConstants();
  void WarnIfLastWasSkipped() const;
  // Ends the loan, and waits for every job.
  absl::Status Drain();

  const TrackerOptions options_;
  const Notify notify_ = NotifyFor(options_);
  const Client client_;
  TrackedModel model_;
  WaitMeter meter_{model_};
  Constants constants_{model_, notify_};
  LongWait long_wait_{model_, options_, notify_};
  Capturer capturer_{model_, options_, notify_, long_wait_};
  Teaching teaching_{model_, options_, capturer_, long_wait_, notify_};
  std::unique_ptr<TrainerRun> run_;  // Null while `unregistered_` holds an error.
  absl::Status unregistered_;        // Why a LoadState has to come first, if one has.
  std::optional<Load> doubt_;        // One that was cut short.
  int64_t loads_ = 0;
  bool warned_of_step_zero_ = false;
};

}  // namespace ema

#endif  // EMA_CLIENT_CPP_TRACKER_LIVE_TRACKER_H_
