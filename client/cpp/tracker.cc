#include "ema/tracker.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <iostream>
#include <limits>
#include <utility>

#include "absl/strings/match.h"
#include "client/cpp/initial_state.h"
#include "client/cpp/lending.h"
#include "client/cpp/sender.h"
#include "common/status.h"
#include "common/stopwatch.h"

namespace ema {
namespace {

// With two, the trainer can copy one step while the daemon still reads the one before.
constexpr size_t kSlots = 2;
constexpr int64_t kLargest = std::numeric_limits<int64_t>::max();

// PyTorch counts a write to a tensor when the write ends. So a loan is confirmed from another
// thread only after any write that overlapped the daemon's read has had ample time to end.
double IdleLoanSeconds(int64_t lent_bytes) { return 0.2 + static_cast<double>(lent_bytes) / 0.5e9; }

Notify NotifyFor(const TrackerOptions& options) {
  return [prefix = absl::StrCat("model ", Quoted(options.name), ": "), sink = options.on_notice](
             Notice::Kind kind, const std::string& text) {
    const bool bare = kind == Notice::Kind::kDaemonStarted || text.starts_with(prefix);
    const Notice notice{kind, bare ? text : prefix + text};
    if (sink) return sink(notice);
    if (kind != Notice::Kind::kInfo) std::cerr << "ema-sidecar: " << notice.text << '\n';
  };
}

// Errors from the daemon name the model already.
absl::Status Named(const absl::Status& status, const std::string& name) {
  return absl::StartsWith(status.message(), "model \"") ? status : AboutModel(status, name);
}

class LiveTracker {
 public:
  LiveTracker(TrackerOptions options, Client client, TrackedModel model)
      : options_(std::move(options)),
        notify_(NotifyFor(options_)),
        client_(std::move(client)),
        model_(std::move(model)),
        pool_(options_.threads),
        lending_(model_, pool_, notify_) {}

  int64_t step() const { return last_step_; }

  absl::Status Register() {
    EMA_ASSIGN_OR_RETURN(const InitialState initial, FromWeights(model_));
    absl::Status status = Open(initial);
    if (!absl::IsAlreadyExists(status)) return status;
    // What an earlier run left is in the way only if no saved state is loaded over it.
    const absl::StatusOr<ModelStats> earlier = client_.Stats(options_.name);
    if (!earlier.ok() || earlier->state == RunState::kRunning) return status;
    name_taken_ = status;
    return absl::OkStatus();
  }

  absl::Status Push(const PushOptions& push) {
    EMA_RETURN_IF_ERROR(name_taken_);
    EMA_ASSIGN_OR_RETURN(PushJob job, JobFor(push));
    if (job.step == last_step_) {
      sender_->Submit(std::move(job));
      return Collect();
    }
    const int64_t step = job.step;
    const int64_t samples = job.samples;
    const bool due = std::any_of(options_.tracks.begin(), options_.tracks.end(),
                                 [&](const auto& t) { return t.schedule.IsDue(last_step_, step); });
    if (due) EMA_RETURN_IF_ERROR(Capture(std::move(job)));
    last_step_ = step;
    last_samples_ = samples;
    needs_step_ = false;
    return Collect();
  }

  absl::Status Fence() {
    EMA_RETURN_IF_ERROR(SettleLoan());
    return lending_.JudgeTrial();
  }

  absl::Status EndLoan() {
    lending_.CancelTrial();
    return SettleLoan();
  }

  absl::Status EndIdleLoan() {
    if (!loan_ || loan_->word.state() != PushState::kRead) return absl::OkStatus();
    if (!loan_->read_since) loan_->read_since.emplace();
    if (loan_->read_since->Seconds() < IdleLoanSeconds(loan_->bytes)) return absl::OkStatus();
    return SettleLoan();
  }

  absl::Status Wait() {
    EMA_RETURN_IF_ERROR(name_taken_);
    EMA_RETURN_IF_ERROR(Drain());
    return Collect();
  }

  absl::StatusOr<Snapshot> GetSnapshot(const std::string& track) {
    EMA_RETURN_IF_ERROR(Wait());
    EMA_RETURN_IF_ERROR(lasting_failure_);
    EMA_ASSIGN_OR_RETURN(Snapshot snapshot, client_.GetSnapshot(options_.name, {{track}}));
    if (snapshot.run_id == sender_->session().welcome().run_id) return snapshot;
    return absl::PermissionDeniedError("another trainer has replaced it");
  }

  absl::StatusOr<TrackerState> SaveState() {
    TrackerState state{last_step_, last_samples_};
    for (const TrackSpec& track : options_.tracks) {
      EMA_ASSIGN_OR_RETURN(Snapshot snapshot, GetSnapshot(track.name));
      state.tracks.push_back({std::move(snapshot), ScheduleText(track.schedule)});
    }
    return state;
  }

  absl::Status LoadState(const TrackerState& state) {
    EMA_RETURN_IF_ERROR(Drain());
    lending_.CancelTrial();
    EMA_RETURN_IF_ERROR(model_.Refresh());
    EMA_ASSIGN_OR_RETURN(const InitialState initial,
                         FromSavedState(state, model_.manifest(), options_, notify_));
    return Open(initial);
  }

  // As Wait, but a failure that the trainer has been told of is not raised again.
  absl::Status WaitAtEnd() {
    if (!sender_) return absl::OkStatus();
    EMA_RETURN_IF_ERROR(Drain());
    const bool known = !lasting_failure_.ok();
    const absl::Status status = Collect();
    return known ? absl::OkStatus() : status;
  }

  absl::Status EndRun(bool failed) {
    if (!sender_ || sender_->IsDropping()) return absl::OkStatus();
    const absl::Status status = sender_->session().Finish(
        failed, waited_seconds_, {options_.client.timeout, options_.client.check_interrupt});
    // Every push was applied. If the model has since been deleted or taken, there is no run to end.
    if (absl::IsNotFound(status) || absl::IsPermissionDenied(status)) return absl::OkStatus();
    return absl::IsCancelled(status) ? status : Judge(status);
  }

  absl::Status Close(bool failed) {
    absl::Status status = WaitAtEnd();
    if (!absl::IsCancelled(status)) status.Update(EndRun(failed));
    loan_.reset();
    sender_.reset();
    slots_.clear();
    status.Update(lending_.Close());
    return status;
  }

  void AddWait(double seconds) { waited_seconds_ += seconds; }

 private:
  struct Loan {
    std::shared_ptr<const Slot> slot;  // It holds the word.
    CommitWord word;
    int64_t step;
    int64_t bytes;
    std::optional<Stopwatch> read_since;
  };

  struct UsedSlot {
    std::shared_ptr<const Slot> slot;
    uint64_t job = 0;
  };

  absl::Status Open(const InitialState& initial) {
    const uint64_t replaced = sender_ ? sender_->session().welcome().tracker_id : 0;
    EMA_ASSIGN_OR_RETURN(std::unique_ptr<Session> session,
                         Session::Open(client_, options_, initial, replaced, notify_));
    const Session::Welcome& welcome = session->welcome();
    last_step_ = welcome.step;
    last_samples_ = welcome.samples;
    needs_step_ = welcome.resumed;
    name_taken_ = lasting_failure_ = absl::OkStatus();
    sender_ = std::make_unique<Sender>(std::move(session), options_.client.timeout);
    return model_.AdoptRules(welcome.rules);
  }

  absl::StatusOr<PushJob> JobFor(const PushOptions& push) {
    if (needs_step_ && !push.step) {
      return StepError("it was resumed at step ", last_step_,
                       ", so the first push must name its step");
    }
    PushJob job{++last_job_, push.step.value_or(last_step_ + (last_step_ < kLargest ? 1 : 0))};
    if (job.step < last_step_ || (job.step == last_step_ && needs_step_)) {
      return StepError("step ", job.step, " is not ahead of step ", last_step_,
                       "; load_state_dict takes the average back to an earlier step");
    }
    const int64_t samples = push.samples.value_or(0);
    if (push.samples && (samples < 1 || samples > kLargest - last_samples_)) {
      return InvalidError("samples must be above 0 and keep the total in 63 bits, not ", samples);
    }
    job.samples = last_samples_ + samples;
    job.decays = push.decays;
    if (push.decay) {
      if (options_.tracks.size() > 1) {
        return InvalidError("give a decay by track name; the tracks are ",
                            TrackNamesText(options_.tracks));
      }
      job.decays[options_.tracks.front().name] = *push.decay;
    }
    if (job.step == last_step_) return job;
    EMA_RETURN_IF_ERROR(
        ValidatePush(options_.tracks, job.decays, last_step_, last_samples_, job.samples));
    return job;
  }

  absl::Status Capture(PushJob job) {
    EMA_RETURN_IF_ERROR(SettleLoan());
    EMA_RETURN_IF_ERROR(model_.Refresh());
    EMA_RETURN_IF_ERROR(model_.CheckConstants());
    EMA_ASSIGN_OR_RETURN(job.plan, lending_.Plan(sender_->session().shares_memory()));
    EMA_ASSIGN_OR_RETURN(job.slot, TakeSlot(job.plan->slot_bytes, job.number));
    if (sender_->IsDropping()) return absl::OkStatus();
    EMA_RETURN_IF_ERROR(model_.UpdateMirrors(job.plan->staged));
    const CommitWord word = job.slot->Word(job.number);
    const bool lends = !job.plan->lent.empty();
    word.Open(lends ? PushState::kLent : PushState::kConfirmed);
    job.plan->Stage(model_, *job.slot, pool_);
    EMA_RETURN_IF_ERROR(lending_.Begin(job.slot));
    if (lends) loan_.emplace(Loan{job.slot, word, job.step, job.plan->lent_bytes});
    job.trainer_wait_seconds = waited_seconds_;
    sender_->Submit(std::move(job));
    return absl::OkStatus();
  }

  // A slot that no pending job uses.
  absl::StatusOr<std::shared_ptr<const Slot>> TakeSlot(int64_t bytes, uint64_t job) {
    std::erase_if(slots_, [&](const UsedSlot& used) { return used.slot->mapping.size() != bytes; });
    auto oldest =
        std::min_element(slots_.begin(), slots_.end(),
                         [](const UsedSlot& a, const UsedSlot& b) { return a.job < b.job; });
    if (slots_.empty() || (slots_.size() < kSlots && sender_->IsPending(oldest->job))) {
      absl::StatusOr<std::shared_ptr<Slot>> added = Slot::Create(bytes);
      if (added.ok()) oldest = slots_.insert(slots_.end(), {*std::move(added)});
      if (slots_.empty()) return WithContext(added.status(), "cannot stage the weights");
    }
    EMA_RETURN_IF_ERROR(AwaitSender([&] { return sender_->WaitASlice(oldest->job); }));
    oldest->job = job;
    return oldest->slot;
  }

  // The sender enforces the timeout, and ends every wait on it when that passes.
  absl::Status AwaitSender(absl::FunctionRef<bool()> wait_a_slice) const {
    return Await({kForever, options_.client.check_interrupt}, wait_a_slice);
  }

  // Waits until the daemon has read the loan, and then confirms or revokes it.
  absl::Status SettleLoan() {
    if (!loan_) return absl::OkStatus();
    const CommitWord word = loan_->word;
    EMA_RETURN_IF_ERROR(AwaitSender([&] {
      if (word.state() == PushState::kLent) word.WaitWhile(PushState::kLent, kWaitSlice);
      return word.state() != PushState::kLent;
    }));
    EMA_ASSIGN_OR_RETURN(const std::vector<size_t> disturbed, lending_.Disturbed());
    if (disturbed.empty()) {
      word.Advance(PushState::kRead, PushState::kConfirmed);
    } else {
      word.Revoke();
      notify_(Notice::Kind::kWarning,
              absl::StrCat("step ", loan_->step, " is left out of the average: ",
                           TensorsText(model_.manifest(), disturbed),
                           " changed while lent to the daemon; call fence() before writing to "
                           "weights outside the optimizer's step"));
    }
    loan_.reset();
    return absl::OkStatus();
  }

  absl::Status Drain() {
    if (!sender_) return absl::OkStatus();
    EMA_RETURN_IF_ERROR(SettleLoan());
    return AwaitSender([&] { return sender_->WaitASlice(last_job_); });
  }

  // Passes on what the sender has to say.
  absl::Status Collect() {
    Sender::Report report = sender_->TakeReport();
    lasting_failure_ = report.lasting_failure;
    absl::Status status = Judge(report.new_failure);
    for (const std::string& warning : report.warnings) notify_(Notice::Kind::kWarning, warning);
    if (options_.on_error == OnError::kRaise) status.Update(lasting_failure_);
    return status;
  }

  // What a failure of the daemon means for the trainer.
  absl::Status Judge(const absl::Status& failure) const {
    if (failure.ok() || options_.on_error == OnError::kRaise) return failure;
    notify_(Notice::Kind::kWarning,
            absl::StrCat(failure.message(), "; training goes on, and the average does not move"));
    return absl::OkStatus();
  }

  const TrackerOptions options_;
  const Notify notify_;
  const Client client_;
  TrackedModel model_;
  ThreadPool pool_;
  Lending lending_;
  std::vector<UsedSlot> slots_;
  std::unique_ptr<Sender> sender_;  // Null while `name_taken_` holds an error.
  std::optional<Loan> loan_;
  absl::Status name_taken_;
  absl::Status lasting_failure_;
  int64_t last_step_ = 0;
  int64_t last_samples_ = 0;
  uint64_t last_job_ = 0;
  bool needs_step_ = false;
  double waited_seconds_ = 0;
};

// Lets one call at a time through to the tracker, and none after a close or a fork.
class GuardedTracker final : public Tracker {
 public:
  GuardedTracker(std::string name, Notify notify, std::unique_ptr<LiveTracker> live)
      : name_(std::move(name)), notify_(std::move(notify)), live_(std::move(live)) {}

  ~GuardedTracker() override {
    if (!CheckNotForked().ok()) {
      // Its threads and sockets are the parent's.
      [[maybe_unused]] const LiveTracker* leaked = live_.release();
    } else if (const absl::Status status = Close(std::uncaught_exceptions() > 0); !status.ok()) {
      notify_(Notice::Kind::kWarning, std::string(status.message()));
    }
  }

  absl::Status Push(const PushOptions& options) override {
    return Timed([&] {
      if (averages_in_use_ <= 0) return live_->Push(options);
      return absl::AbortedError("the model holds its average, which must not be pushed");
    });
  }

  // A tracker that is closed has no loan to end.
  absl::Status Fence() override {
    return live_ ? Timed([&] { return live_->Fence(); }) : absl::OkStatus();
  }
  absl::Status EndLoan() override {
    return live_ ? Timed([&] { return live_->EndLoan(); }) : absl::OkStatus();
  }
  absl::Status EndIdleLoan() override {
    return live_ ? Guarded([&] { return live_->EndIdleLoan(); }) : absl::OkStatus();
  }

  absl::Status Wait() override {
    return Guarded([&] { return live_->Wait(); });
  }

  absl::StatusOr<Snapshot> GetSnapshot(const std::string& track) override {
    absl::StatusOr<Snapshot> snapshot;
    EMA_RETURN_IF_ERROR(Guarded([&] { return (snapshot = live_->GetSnapshot(track)).status(); }));
    return snapshot;
  }

  absl::StatusOr<TrackerState> SaveState() override {
    absl::StatusOr<TrackerState> state;
    EMA_RETURN_IF_ERROR(Guarded([&] { return (state = live_->SaveState()).status(); }));
    return state;
  }

  absl::Status LoadState(const TrackerState& state) override {
    return Guarded([&] { return live_->LoadState(state); });
  }

  void SetAverageInUse(bool in_use) override { averages_in_use_ += in_use ? 1 : -1; }

  absl::Status Close(bool failed) override {
    if (!live_) return absl::OkStatus();
    return Guarded([&] {
      closed_at_step_ = live_->step();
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

  int64_t step() const override { return live_ ? live_->step() : closed_at_step_; }

 private:
  absl::Status Guarded(absl::FunctionRef<absl::Status()> call) {
    EMA_RETURN_IF_ERROR(CheckNotForked());
    if (busy_.exchange(true)) {
      return Named(absl::AbortedError("its tracker is in the middle of another call, which this "
                                      "thread or signal handler has interrupted"),
                   name_);
    }
    const absl::Status status = live_ ? call() : absl::AbortedError("its tracker is closed");
    busy_ = false;
    return Named(status, name_);
  }

  absl::Status Timed(absl::FunctionRef<absl::Status()> call) {
    return Guarded([&] {
      const Stopwatch stopwatch;
      absl::Status status = call();
      live_->AddWait(stopwatch.Seconds());
      return status;
    });
  }

  const std::string name_;
  const Notify notify_;
  std::unique_ptr<LiveTracker> live_;
  std::atomic<bool> busy_ = false;
  std::atomic<int> averages_in_use_ = 0;
  int64_t closed_at_step_ = 0;
};

absl::StatusOr<std::unique_ptr<LiveTracker>> Start(std::shared_ptr<WeightSource> source,
                                                   const TrackerOptions& options) {
  EMA_RETURN_IF_ERROR(ValidateTracks(options.tracks));
  EMA_RETURN_IF_ERROR(ValidateShadowDtype(options.shadow_dtype));
  EMA_ASSIGN_OR_RETURN(Client client, Client::Create(options.client));
  EMA_ASSIGN_OR_RETURN(TrackedModel model,
                       TrackedModel::Create(std::move(source), options.rules, NotifyFor(options)));
  auto live = std::make_unique<LiveTracker>(options, std::move(client), std::move(model));
  EMA_RETURN_IF_ERROR(live->Register());
  return live;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Tracker>> Tracker::Create(std::shared_ptr<WeightSource> source,
                                                         const TrackerOptions& options) {
  EMA_RETURN_IF_ERROR(ValidateName("model", options.name));
  absl::StatusOr<std::unique_ptr<LiveTracker>> live = Start(std::move(source), options);
  if (!live.ok()) return Named(live.status(), options.name);
  return std::make_unique<GuardedTracker>(options.name, NotifyFor(options), *std::move(live));
}

}  // namespace ema
