#include "client/cpp/tracker/live_tracker.h"

#include <algorithm>
#include <iostream>
#include <limits>
#include <thread>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "client/cpp/session/initial_state.h"
#include "common/base/status.h"

namespace ema {
namespace {

// With two, the trainer can copy one step while the daemon still reads the one before.
constexpr size_t kSlots = 2;
// A second slot that takes more of a GPU than this is not worth it. With one, the trainer's thread
// still runs a whole step ahead of its GPU.
constexpr int64_t kMostGpuBytesTwice = int64_t{64} << 20;
// For one call of the trainer's own, in case it is that call which ends each daemon.
constexpr int kMostReconnections = 20;
// For a health check during an outage, which has had its timeout already.
constexpr double kLastLookSeconds = 0.25;
constexpr int64_t kLargest = std::numeric_limits<int64_t>::max();

// PyTorch counts a write to a tensor when the write ends. So a loan is confirmed from another
// thread only after any write that overlapped the daemon's read has had ample time to end.
double IdleLoanSeconds(int64_t lent_bytes) { return 0.2 + static_cast<double>(lent_bytes) / 0.5e9; }

int64_t GpuBytes(const SlotSize& size) {
  int64_t total = 0;
  for (const auto& [gpu, bytes] : size.gpu_bytes) total += bytes;
  return total;
}

}  // namespace

Notify NotifyFor(const TrackerOptions& options) {
  return [prefix = absl::StrCat("model ", Quoted(options.name), ": "), sink = options.on_notice](
             Notice::Kind kind, const std::string& text) {
    const bool bare = kind == Notice::Kind::kDaemonStarted || text.starts_with(prefix);
    const Notice notice{kind, bare ? text : prefix + text};
    if (sink) return sink(notice);
    if (kind != Notice::Kind::kInfo) std::cerr << "ema-sidecar: " << notice.text << '\n';
  };
}

LiveTracker::LiveTracker(TrackerOptions options, Client client, TrackedModel model)
    : options_(std::move(options)),
      notify_(NotifyFor(options_)),
      client_(std::move(client)),
      model_(std::move(model)),
      pool_(options_.threads),
      meter_(model_),
      copier_(model_),
      constants_(model_, notify_),
      lending_(std::in_place, model_, pool_, copier_, notify_),
      sum_(std::in_place, model_, copier_, notify_) {}

absl::Status LiveTracker::Register() {
  if (options_.await_state) {
    unregistered_ = absl::AbortedError(
        "its tracker awaits a saved state and has no average yet; call load_state_dict first");
    return NameShadowDevice(options_, model_).status();
  }
  EMA_ASSIGN_OR_RETURN(InitialState initial, FromWeights(model_, copier_));
  initial.run_id = options_.shard.job_id;
  absl::StatusOr<std::unique_ptr<Session>> session =
      Session::Open(client_, options_, model_, initial, 0, notify_);
  if (session.ok()) {
    EMA_RETURN_IF_ERROR(TakeRun(*std::move(session), std::nullopt));
    sum_->Restart(initial);
    if (!needs_step_) return constants_.CheckSome();
    return ExpectStoredConstants();
  }
  absl::Status status = session.status();
  if (!absl::IsAlreadyExists(status)) return status;
  // What an earlier run left is in the way only if no saved state is loaded over it.
  const absl::StatusOr<ModelStats> earlier = client_.Stats(options_.name);
  // One of another number of ranks has another name, and the first rank to load takes its place.
  const bool is_rival = absl::IsNotFound(earlier.status());
  if (!is_rival && (!earlier.ok() || earlier->state == RunState::kRunning)) return status;
  unregistered_ = status;
  return absl::OkStatus();
}

absl::Status LiveTracker::ExpectStoredConstants() {
  Selection constants;
  for (const TensorSpec& tensor : model_.manifest()) {
    if (tensor.rule == Rule::kOnce) constants.names.push_back(tensor.name);
  }
  if (constants.names.empty()) return absl::OkStatus();
  const absl::StatusOr<Snapshot> stored = client_.GetSnapshot(
      options_.name,
      {.selection = constants, .tracker_id = sender_->session().welcome().tracker_id});
  if (stored.ok()) constants_.Expect(*stored);
  // The run can go on without the comparison.
  return absl::IsCancelled(stored.status()) ? stored.status() : absl::OkStatus();
}

absl::Status LiveTracker::Push(const PushOptions& push, const std::vector<TensorDelta>* deltas) {
  if (doubt_) EMA_RETURN_IF_ERROR(SettleDoubt());
  EMA_RETURN_IF_ERROR(unregistered_);
  EMA_ASSIGN_OR_RETURN(PushJob job, JobFor(push));
  if (job.step == last_step_) {
    if (job.step == 0 && !std::exchange(warned_of_step_zero_, true)) {
      notify_(Notice::Kind::kWarning,
              "a push of step 0 is ignored, since that step is the registration; count from 1");
    }
    sender_->Submit(std::move(job));
    return Collect();
  }
  const int64_t step = job.step;
  const int64_t samples = job.samples;
  const bool due = std::any_of(options_.tracks.begin(), options_.tracks.end(),
                               [&](const auto& t) { return t.schedule.IsDue(last_step_, step); });
  if (deltas != nullptr) {
    EMA_RETURN_IF_ERROR(CaptureSum(std::move(job), *deltas, due));
  } else {
    sum_->Restart();
    if (due) EMA_RETURN_IF_ERROR(Capture(std::move(job)));
  }
  last_step_ = step;
  last_samples_ = samples;
  needs_step_ = false;
  return Collect();
}

absl::Status LiveTracker::Fence() {
  EMA_ASSIGN_OR_RETURN(const bool capturing, copier_.IsCapturing());
  if (capturing) {
    lending_->StopLendingOnGpus("a CUDA graph will write to them with no fence");
  } else {
    EMA_ASSIGN_OR_RETURN(const bool was_written, lending_->JudgeRetrial());
    if (was_written && loan_) loan_->word.Revoke();
  }
  EMA_RETURN_IF_ERROR(SettleLoan());
  return lending_->JudgeTrial();
}

absl::Status LiveTracker::EndLoan() {
  lending_->CancelTrial();
  return SettleLoan();
}

absl::Status LiveTracker::EndIdleLoan() {
  if (!loan_ || loan_->word.state() != PushState::kRead) return absl::OkStatus();
  if (!loan_->read_since) loan_->read_since.emplace();
  if (loan_->read_since->Seconds() < IdleLoanSeconds(loan_->plan->lent_bytes)) {
    return absl::OkStatus();
  }
  return SettleLoan();
}

absl::Status LiveTracker::Wait() {
  EMA_RETURN_IF_ERROR(SettleDoubt());
  EMA_RETURN_IF_ERROR(unregistered_);
  EMA_RETURN_IF_ERROR(Drain());
  EMA_RETURN_IF_ERROR(SettleDoubt());  // The daemon may have been out of reach until now.
  return Collect();
}

absl::StatusOr<Snapshot> LiveTracker::GetSnapshot(const std::string& track) {
  EMA_RETURN_IF_ERROR(AwaitDaemonThatIsBack());
  EMA_RETURN_IF_ERROR(Wait());
  absl::StatusOr<Snapshot> snapshot;
  // A daemon that has just restored the run serves an older step, until the run is claimed again.
  for (int tries = 0;; ++tries) {
    EMA_RETURN_IF_ERROR(lasting_failure_);
    const uint64_t reconnections = sender_->reconnections();
    snapshot = client_.GetSnapshot(
        options_.name,
        {.selection = {track}, .tracker_id = sender_->session().welcome().tracker_id});
    EMA_ASSIGN_OR_RETURN(const bool again, HasReconnected(snapshot.status(), reconnections));
    if (IsTimeout(snapshot.status())) return snapshot;
    EMA_RETURN_IF_ERROR(Collect());
    if (!again && lasting_failure_.ok()) break;
    if (tries == kMostReconnections) {
      return snapshot.ok() ? absl::UnavailableError("the daemon keeps ending") : snapshot;
    }
  }
  if (!snapshot.ok() || snapshot->run_id == sender_->session().welcome().run_id) return snapshot;
  return absl::PermissionDeniedError("another trainer has replaced it");
}

absl::Status LiveTracker::CheckFrozen() {
  if (!constants_.any()) return absl::OkStatus();
  const absl::Status fits = model_.Refresh();
  if (fits.ok()) return constants_.CheckAll();
  return absl::IsCancelled(fits) ? fits : absl::OkStatus();  // A push reports all else.
}

absl::StatusOr<TrackerState> LiveTracker::SaveState() {
  EMA_RETURN_IF_ERROR(AwaitDaemonThatIsBack());
  EMA_RETURN_IF_ERROR(SettleDoubt());
  TrackerState state{last_step_, last_samples_};
  for (const TrackSpec& track : options_.tracks) {
    EMA_ASSIGN_OR_RETURN(Snapshot snapshot, GetSnapshot(track.name));
    state.tracks.push_back({std::move(snapshot), ScheduleText(track.schedule)});
  }
  return state;
}

absl::Status LiveTracker::WaitAtEnd() {
  EMA_RETURN_IF_ERROR(SettleDoubt());
  if (!sender_) return absl::OkStatus();
  EMA_RETURN_IF_ERROR(Drain());
  const bool known = !lasting_failure_.ok();
  const absl::Status status = Collect();
  return known ? absl::OkStatus() : status;
}

bool LiveTracker::InOutage() const {
  return sender_ && absl::IsUnavailable(sender_->lasting_failure());
}

absl::Status LiveTracker::AwaitDaemonThatIsBack() const {
  if (!InOutage() || !sender_->session().DaemonAnswers({kLastLookSeconds})) return absl::OkStatus();
  // The sender's second look from now is sure to have seen it.
  const uint64_t looks = sender_->recoveries() + 2;
  return AwaitSender([&] {
    std::this_thread::sleep_for(kWaitSlice);
    return !InOutage() || sender_->recoveries() >= looks;
  });
}

absl::Status LiveTracker::EndRun(bool failed) {
  if (!sender_) return absl::OkStatus();
  EMA_RETURN_IF_ERROR(AwaitDaemonThatIsBack());
  absl::Status status = sender_->IsDropping() ? absl::OkStatus() : Finish(failed);
  if (absl::IsCancelled(status) || !InOutage()) return status;
  absl::Status loss = ReportLoss();
  return loss.ok() ? status : loss;
}

absl::Status LiveTracker::ReportLoss() {
  const Session& session = sender_->session();
  if (options_.transient || session.safe_step() >= last_step_) return absl::OkStatus();
  const absl::Status outage = sender_->lasting_failure();
  const std::string steps = absl::StrCat("steps ", session.safe_step() + 1, " to ", last_step_);
  if (IsTimeout(outage) && !session.lost_daemon()) {
    notify_(Notice::Kind::kNotDurable,
            absl::StrCat(steps,
                         " are in no checkpoint that the trainer has heard of, and are lost "
                         "unless the daemon recovers: ",
                         outage.message()));
    return absl::OkStatus();
  }
  const std::string text = absl::StrCat(
      steps, " are lost, since they are in no checkpoint that the trainer has heard of: ",
      outage.message());
  if (options_.on_error == OnError::kRaise) return absl::UnavailableError(text);
  notify_(Notice::Kind::kWarning, text);
  return absl::OkStatus();
}

absl::Status LiveTracker::Finish(bool failed) {
  meter_.Collect().IgnoreError();  // A GPU that has failed does not keep the run from ending.
  absl::Status status;
  for (int tries = 0; tries <= kMostReconnections; ++tries) {
    const uint64_t reconnections = sender_->reconnections();
    status =
        sender_->session().Finish(failed, meter_.times(), PatienceOf(options_.client), notify_);
    if (status.ok()) break;
    EMA_ASSIGN_OR_RETURN(const bool again, HasReconnected(status, reconnections));
    if (!again) break;
  }
  const Sender::Report report = sender_->TakeReport();
  for (const Notice& notice : report.notices) notify_(notice.kind, notice.text);
  if (!report.new_failure.ok()) status = report.new_failure;
  // Every push was applied. If the model has since been deleted or taken, there is no run to end.
  if (absl::IsNotFound(status) || absl::IsPermissionDenied(status)) return absl::OkStatus();
  return absl::IsCancelled(status) ? status : Judge(status);
}

absl::Status LiveTracker::Close(bool failed) {
  absl::Status status = WaitAtEnd();
  if (!absl::IsCancelled(status)) {
    // Its error names the lost steps, if there are any.
    absl::Status ended = EndRun(failed);
    if (absl::IsUnavailable(ended) || status.ok()) status = std::move(ended);
  }
  if (absl::IsCancelled(status) && sender_ && !options_.transient &&
      sender_->session().safe_step() < last_step_) {
    notify_(
        Notice::Kind::kNotDurable,
        absl::StrCat("close() was interrupted, so its run may count as crashed, and the average "
                     "may lack the last of the steps up to ",
                     last_step_));
  }
  copier_.Flush();
  loan_.reset();
  sender_.reset();
  slots_.clear();
  status.Update(lending_->Close());
  return status;
}

absl::StatusOr<PushJob> LiveTracker::JobFor(const PushOptions& push) {
  if (needs_step_ && !push.step) {
    return StepError("it was resumed at step ", last_step_,
                     ", so the first push must name its step");
  }
  PushJob job{++last_job_, push.step.value_or(last_step_ + (last_step_ < kLargest ? 1 : 0))};
  if (job.step < last_step_ || (job.step == last_step_ && needs_step_)) {
    return StepError("step ", job.step, " is not ahead of step ", last_step_,
                     "; load_state_dict takes the average back to an earlier step, and "
                     "if_exists=\"replace\" starts it again");
  }
  // The daemon would refuse it too, but only after this tracker had moved on to that step.
  const int64_t max_gap = sender_->session().welcome().max_step_gap;
  if (max_gap > 0 && job.step - last_step_ > max_gap) {
    return StepError("step ", job.step, " is ", job.step - last_step_, " ahead of step ",
                     last_step_, "; the limit is ", max_gap, " (emad --max-step-gap)");
  }
  job.previous_step = last_step_;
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

absl::Status LiveTracker::LookAtModel() {
  EMA_RETURN_IF_ERROR(SettleLoan());
  EMA_RETURN_IF_ERROR(model_.Refresh());
  EMA_ASSIGN_OR_RETURN(const bool capturing, copier_.IsCapturing());
  if (capturing) {
    return InvalidError("a push cannot be part of a CUDA graph; push after each replay");
  }
  return constants_.CheckSome();
}

absl::Status LiveTracker::CaptureSum(PushJob job, const std::vector<TensorDelta>& deltas,
                                     bool due) {
  EMA_RETURN_IF_ERROR(Drain());
  lending_->CancelTrial();
  EMA_RETURN_IF_ERROR(LookAtModel());
  EMA_RETURN_IF_ERROR(sum_->Add(deltas));
  if (!due) return absl::OkStatus();
  job.plan = sum_->plan();
  job.slot = sum_->slot();
  job.slot->Word(job.number).Open(PushState::kConfirmed);
  job.as_delta =
      !sender_->session().transports().shares_memory() && options_.transport != Transport::kStream;
  job.times = meter_.times();
  sender_->Submit(std::move(job));
  return absl::OkStatus();
}

absl::Status LiveTracker::Capture(PushJob job) {
  EMA_RETURN_IF_ERROR(LookAtModel());
  if (!sender_->IsDropping()) EMA_RETURN_IF_ERROR(PlanCapture(job));
  if (!job.slot || sender_->IsDropping()) return absl::OkStatus();

  const CapturePlan& plan = *job.plan;
  EMA_RETURN_IF_ERROR(model_.PrepareToRead(plan.staged));
  const CommitWord word = job.slot->Word(job.number);
  const bool lends = !plan.lent.empty();
  word.Open(lends ? PushState::kLent : PushState::kConfirmed);
  std::shared_ptr<const void> held;
  if (!plan.side_stream_gpus.empty()) {
    EMA_ASSIGN_OR_RETURN(held, model_.KeepAllocated(plan.lent));
  }
  // With no loan, nothing would keep the weights allocated for the pieces that are issued later.
  absl::Cleanup flush = [this] { copier_.Flush(); };
  EMA_ASSIGN_OR_RETURN(job.side_copies, copier_.Start(plan, job.slot));
  plan.Stage(*job.slot, pool_);
  EMA_RETURN_IF_ERROR(lending_->Begin(job.slot));
  std::move(flush).Cancel();
  if (lends) loan_.emplace(Loan{job.slot, job.plan, word, job.step, std::move(held)});
  const Transports& transports = sender_->session().transports();
  job.as_delta = options_.transport == Transport::kDelta;
  job.verdict_first = lends && (!transports.shares_memory() ||
                                (plan.lent_regions.empty() && !transports.shadow_gpu().empty()));
  sum_->Restart(job);
  job.times = meter_.times();
  sender_->Submit(std::move(job));
  return absl::OkStatus();
}

absl::Status LiveTracker::PlanCapture(PushJob& job) {
  Transports& transports = sender_->session().transports();
  if (transports.NeedsProbe(model_.gpus())) {  // Weights have moved there since the registration.
    EMA_RETURN_IF_ERROR(AwaitSender([&] { return sender_->WaitASlice(job.number); }));
    if (sender_->IsDropping()) return absl::OkStatus();
    absl::Status probed =
        sender_->session().ProbeGpus(model_.gpus(), PatienceOf(options_.client), notify_);
    if (!probed.ok() && !absl::IsUnavailable(probed)) return probed;
    if (!probed.ok()) {
      sender_->NoteOutage(probed);
      return absl::OkStatus();
    }
  }
  EMA_ASSIGN_OR_RETURN(job.plan, lending_->Plan(transports.reach()));
  absl::Status taken = TakeSlot(job);
  if (!absl::IsResourceExhausted(taken) || GpuBytes(job.plan->slot_size) == 0) return taken;
  lending_->StopStagingOnGpus(std::string(taken.message()));
  return PlanCapture(job);
}

absl::Status LiveTracker::TakeSlot(PushJob& job) {
  const SlotSize& size = job.plan->slot_size;
  if (!slots_.empty() && slots_.front().slot->size != size) {
    for (UsedSlot& used : std::exchange(slots_, {})) job.retired.push_back(std::move(used.slot));
  }
  auto oldest =
      std::min_element(slots_.begin(), slots_.end(),
                       [](const UsedSlot& a, const UsedSlot& b) { return a.job < b.job; });
  const size_t most = GpuBytes(size) > kMostGpuBytesTwice ? 1 : kSlots;
  if (slots_.empty() || (slots_.size() < most && sender_->IsPending(oldest->job))) {
    const absl::StatusOr<std::shared_ptr<Slot>> added = Slot::Create(size);
    if (added.ok()) oldest = slots_.insert(slots_.end(), {*added});
    if (slots_.empty()) return WithContext(added.status(), "cannot stage the weights");
  }
  if (!oldest->slot->page_lock.ok() && !std::exchange(warned_of_pinning_, true)) {
    notify_(Notice::Kind::kSlowPath, absl::StrCat("each push waits for the GPU: ",
                                                  oldest->slot->page_lock.status().message()));
  }
  EMA_RETURN_IF_ERROR(AwaitSender([&] { return sender_->WaitASlice(oldest->job); }));
  oldest->job = job.number;
  job.slot = oldest->slot;
  return absl::OkStatus();
}

absl::Status LiveTracker::AwaitSender(absl::FunctionRef<bool()> wait_a_slice) const {
  return Await({kForever, options_.client.check_interrupt}, wait_a_slice);
}

absl::Status LiveTracker::SettleLoan() {
  if (!loan_) return absl::OkStatus();
  const CommitWord word = loan_->word;
  const bool daemon_reads = !loan_->plan->lent_regions.empty();
  EMA_RETURN_IF_ERROR(copier_.Fence(*loan_->plan, *loan_->slot));
  EMA_RETURN_IF_ERROR(AwaitSender([&] {
    if (daemon_reads && word.state() == PushState::kLent) {
      word.WaitWhile(PushState::kLent, kWaitSlice);
    }
    return !daemon_reads || word.state() != PushState::kLent;
  }));
  EMA_ASSIGN_OR_RETURN(const std::vector<size_t> disturbed, lending_->Disturbed());
  if (disturbed.empty()) {
    if (!word.Advance(PushState::kLent, PushState::kConfirmed)) {
      word.Advance(PushState::kRead, PushState::kConfirmed);
    }
  } else if (word.state() != PushState::kRevoked) {
    word.Revoke();
    const Transports& transports = sender_->session().transports();
    const bool in_place =
        daemon_reads && transports.shares_memory() && !transports.shadow_gpu().empty();
    notify_(Notice::Kind::kWarning,
            absl::StrCat(
                "step ", loan_->step,
                in_place ? " may have mixed in later weights, which a shadow on a GPU cannot undo: "
                         : " is left out of the average: ",
                TensorsText(model_.manifest(), disturbed),
                " changed while lent to the daemon; call fence() before writing to "
                "weights outside the optimizer's step"));
  }
  loan_.reset();
  return absl::OkStatus();
}

absl::Status LiveTracker::Drain() {
  if (!sender_) return absl::OkStatus();
  lending_->CancelRetrial();
  EMA_RETURN_IF_ERROR(SettleLoan());
  return AwaitSender([&] { return sender_->WaitASlice(last_job_); });
}

absl::StatusOr<bool> LiveTracker::HasReconnected(const absl::Status& outcome,
                                                 uint64_t reconnections) {
  if (absl::IsCancelled(outcome)) return outcome;
  if (IsTimeout(outcome)) {
    sender_->NoteOutage(outcome);
    return false;
  }
  sender_->Submit({.number = ++last_job_, .check = outcome});
  EMA_RETURN_IF_ERROR(Drain());
  return sender_->reconnections() != reconnections;
}

absl::Status LiveTracker::Collect() {
  Sender::Report report = sender_->TakeReport();
  lasting_failure_ = report.lasting_failure;
  absl::Status status = Judge(report.new_failure);
  for (const Notice& notice : report.notices) notify_(notice.kind, notice.text);
  if (options_.on_error == OnError::kRaise) status.Update(lasting_failure_);
  return status;
}

absl::Status LiveTracker::Judge(const absl::Status& failure) const {
  if (failure.ok() || options_.on_error == OnError::kRaise) return failure;
  notify_(Notice::Kind::kWarning,
          absl::StrCat(failure.message(), "; training goes on, and the average does not move"));
  return absl::OkStatus();
}

}  // namespace ema
