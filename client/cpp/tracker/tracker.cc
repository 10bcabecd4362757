#include "ema/tracker.h"

#include <atomic>
#include <exception>
#include <utility>

#include "client/cpp/tracker/live_tracker.h"
#include "common/base/reason.h"
#include "common/base/status.h"
#include "common/tensor/shards.h"

namespace ema {
namespace {

// Errors from the daemon name the model already.
absl::Status Named(const absl::Status& status, const std::string& name) {
  return Has(status, kAboutModel) ? status : AboutModel(status, name);
}

absl::Status StatusOf(const absl::Status& status) { return status; }
absl::Status StatusOf(const auto& result) { return result.status(); }

// Lets one call at a time through to the tracker, and none after a close or a fork.
class GuardedTracker final : public Tracker {
 public:
  GuardedTracker(std::string name, Notify notify, std::unique_ptr<LiveTracker> live)
      : name_(std::move(name)), notify_(std::move(notify)), live_(std::move(live)) {}

  ~GuardedTracker() override {
    if (!CheckNotForked().ok()) return;
    if (const absl::Status status = Close(std::uncaught_exceptions() > 0); !status.ok()) {
      notify_(Notice::Kind::kWarning, std::string(status.message()));
    }
  }

  absl::Status Push(const PushOptions& options) override { return Push(options, nullptr); }

  absl::Status PushDelta(const std::vector<TensorDelta>& deltas,
                         const PushOptions& options) override {
    return Push(options, &deltas);
  }

  // A tracker that is closed has no loan to end.
  absl::Status Fence() override {
    return live_ ? Timed([&] { return live_->capturer().Fence(); }) : absl::OkStatus();
  }
  absl::Status EndLoan() override {
    return live_ ? Timed([&] { return live_->capturer().EndLoan(); }) : absl::OkStatus();
  }
  absl::Status EndIdleLoan() override {
    return live_ ? Guarded([&] { return live_->capturer().EndIdleLoan(); }) : absl::OkStatus();
  }

  absl::Status Wait() override {
    return Guarded([&] { return live_->Wait(); });
  }

  absl::StatusOr<Snapshot> GetSnapshot(const std::string& track) override {
    return Guarded([&] { return live_->GetSnapshot(track); });
  }

  absl::StatusOr<TrackerState> SaveState() override {
    return Guarded([&] { return live_->SaveState(); });
  }

  absl::Status LoadState(const TrackerState& state) override {
    return Guarded([&] { return live_->LoadState(state); });
  }

  absl::StatusOr<std::vector<std::string>> Refresh() override {
    return Guarded([&] { return live_->Refresh(); });
  }

  absl::Status CheckFrozen() override {
    return live_ ? Guarded([&] { return live_->CheckFrozen(); }) : absl::OkStatus();
  }

  absl::StatusOr<std::shared_ptr<const Mapping>> BorrowSlot() override {
    return Guarded([&] { return live_->BorrowSlot(); });
  }

  absl::Status Teach(const std::shared_ptr<WeightSource>& teacher,
                     const TeachOptions& options) override {
    return Guarded([&] { return live_->Teach(teacher, options); });
  }

  absl::Status StopTeaching(const WeightSource& teacher) override {
    if (!live_) return absl::OkStatus();
    return Guarded([&] {
      live_->StopTeaching(teacher);
      return absl::OkStatus();
    });
  }

  void SetAverageInUse(bool in_use) override { averages_in_use_ += in_use ? 1 : -1; }

  absl::Status Close(bool failed) override {
    if (!live_) return absl::OkStatus();
    return Guarded([&] {
      closed_at_step_ = live_->pushed().step;
      return std::exchange(live_, nullptr)->Close(failed);
    });
  }

  bool closed() const override { return !live_; }

  absl::Status PrepareForExit() override {
    return live_ ? Guarded([&] { return live_->WaitAtEnd(); }) : absl::OkStatus();
  }

  absl::Status EndRunAtExit(bool failed) override {
    return live_ ? Guarded([&] { return live_->EndRun(failed); }) : absl::OkStatus();
  }

  int64_t step() const override { return live_ ? live_->pushed().step : closed_at_step_; }
  int64_t samples() const override { return live_ ? live_->pushed().samples : 0; }
  Manifest manifest() const override { return live_ ? live_->manifest() : Manifest(); }

 private:
  absl::Status Push(const PushOptions& options, const std::vector<TensorDelta>* deltas) {
    return Timed([&] {
      if (averages_in_use_ <= 0) return live_->Push(options, deltas);
      return absl::AbortedError("the model holds its average, which must not be pushed");
    });
  }

  // `call` gives a Status or a StatusOr.
  template <class Function>
  std::invoke_result_t<Function> Guarded(const Function& call) {
    EMA_RETURN_IF_ERROR(CheckNotForked());
    if (busy_.exchange(true)) {
      return Named(absl::AbortedError("its tracker is in the middle of another call, which this "
                                      "thread or signal handler has interrupted"),
                   name_);
    }
    std::invoke_result_t<Function> result =
        live_ ? call()
              : absl::AbortedError("its tracker is closed; a Client can still take its snapshots");
    busy_ = false;
    if (result.ok()) return result;
    return Named(StatusOf(result), name_);
  }

  absl::Status Timed(absl::FunctionRef<absl::Status()> call) {
    return Guarded([&] { return live_->meter().Time(call); });
  }

  const std::string name_;
  const Notify notify_;
  ParentsPtr<LiveTracker> live_;
  std::atomic<bool> busy_ = false;
  std::atomic<int> averages_in_use_ = 0;
  int64_t closed_at_step_ = 0;
};

absl::StatusOr<std::unique_ptr<LiveTracker>> Start(std::shared_ptr<WeightSource> source,
                                                   const TrackerOptions& options) {
  if (!options.client.more_addresses.empty()) return InvalidError("a tracker takes one address");
  if (options.when_busy == WhenBusy::kSkip && options.shard.count > 1) {
    return InvalidError(
        "a sharded model cannot take when_busy=\"skip\", since its shards would "
        "skip different steps; raise the schedule's `every` instead");
  }
  EMA_RETURN_IF_ERROR(ValidateTracks(options.tracks));
  EMA_RETURN_IF_ERROR(ValidateShadowDtype(options.shadow_dtype));
  ClientOptions own = options.client;
  own.autostart = false;  // The session does that, and tells the tracker's user.
  EMA_ASSIGN_OR_RETURN(Client client, Client::Create(std::move(own)));
  EMA_ASSIGN_OR_RETURN(TrackedModel model,
                       TrackedModel::Create(std::move(source), options.rules, NotifyFor(options)));
  auto live = std::make_unique<LiveTracker>(options, std::move(client), std::move(model));
  EMA_RETURN_IF_ERROR(live->Register());
  return live;
}

// With the name that the daemon knows the model or the shard by.
absl::StatusOr<TrackerOptions> UnderOwnName(TrackerOptions options) {
  EMA_RETURN_IF_ERROR(ValidateName("model", options.name));
  if (ShardName::Parse(options.name).count > 1) {
    return InvalidError("the name ", Quoted(options.name), " has the form that is kept for shards");
  }
  const auto& [rank, count, job_id] = options.shard;
  options.name = ShardName{options.name, rank, count}.Text();
  if (ShardName::Parse(options.name).count != count || rank >= count ||
      (count > 1 && job_id.empty())) {
    return InvalidError("a shard takes a rank below its count, and a job_id");
  }
  EMA_RETURN_IF_ERROR(ValidateName("model", options.name));
  return options;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Tracker>> Tracker::Create(std::shared_ptr<WeightSource> source,
                                                         const TrackerOptions& options) {
  EMA_ASSIGN_OR_RETURN(const TrackerOptions own, UnderOwnName(options));
  absl::StatusOr<std::unique_ptr<LiveTracker>> live = Start(std::move(source), own);
  if (!live.ok()) return Named(live.status(), own.name);
  return std::make_unique<GuardedTracker>(own.name, NotifyFor(own), *std::move(live));
}

}  // namespace ema
