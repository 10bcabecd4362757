#include "client/cpp/tracker/live_tracker.h"

#include <algorithm>
#include <iostream>
#include <thread>
#include <utility>

#include "common/base/random_id.h"
#include "common/base/status.h"

namespace ema {

Notify NotifyFor(const TrackerOptions& options) {
  return [prefix = absl::StrCat("model ", Quoted(options.name), ": "), sink = options.on_notice](
             Notice::Kind kind, const std::string& text) {
    const bool bare = kind == Notice::Kind::kDaemonStarted || kind == Notice::Kind::kHousekeeping ||
                      text.starts_with(prefix);
    const Notice notice{kind, bare ? text : prefix + text};
    if (sink) return sink(notice);
    if (kind != Notice::Kind::kInfo) std::cerr << "ema-sidecar: " << notice.text << '\n';
  };
}

absl::Status LiveTracker::Register() {
  if (options_.await_state) {
    unregistered_ = absl::AbortedError(
        "its tracker awaits a saved state and has no average yet; call load_state_dict first");
    return NameShadowDevice(options_, model_).status();
  }
  EMA_ASSIGN_OR_RETURN(InitialState initial, FromWeights(model_));
  initial.run_id = options_.shard.job_id;
  absl::StatusOr<std::unique_ptr<Session>> session =
      Session::Open(client_, options_, model_, initial, 0, notify_);
  if (session.ok()) {
    EMA_RETURN_IF_ERROR(TakeRun(*std::move(session), std::nullopt));
    capturer_.sum().Restart(initial);
    return run_->needs_step() ? ExpectStoredConstants() : constants_.CheckSome();
  }
  absl::Status status = session.status();
  if (!absl::IsAlreadyExists(status) || options_.if_exists == IfExists::kReplaceEnded)
    return status;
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
      options_.name, {.selection = constants, .tracker_id = run_->session().welcome().tracker_id});
  if (stored.ok()) constants_.Expect(*stored);
  // The run can go on without the comparison.
  return absl::IsCancelled(stored.status()) ? stored.status() : absl::OkStatus();
}

absl::Status LiveTracker::GoBackFor(const PushOptions& push) {
  const int64_t from = pushed().step;
  if (!run_->needs_step() || !push.step || *push.step < 1 || *push.step > from) {
    return absl::OkStatus();
  }
  const int64_t step = *push.step - 1;
  const Session::Welcome& welcome = run_->session().welcome();
  if (!std::ranges::binary_search(welcome.checkpoint_steps, step)) return absl::OkStatus();
  EMA_RETURN_IF_ERROR(Drain());
  EMA_ASSIGN_OR_RETURN(
      std::unique_ptr<Session> session,
      Session::Open(client_, options_, model_, {.manifest = model_.manifest(), .go_back_to = step},
                    welcome.tracker_id, notify_));
  EMA_RETURN_IF_ERROR(TakeRun(std::move(session), std::nullopt));
  notify_(Notice::Kind::kWarning, absl::StrCat("it was at step ", from,
                                               ", and goes on from its checkpoint of step ", step));
  return ExpectStoredConstants();
}

absl::Status LiveTracker::Push(const PushOptions& push, const std::vector<TensorDelta>* deltas) {
  EMA_RETURN_IF_ERROR(SettleDoubt());
  EMA_RETURN_IF_ERROR(unregistered_);
  if (deltas != nullptr && options_.when_busy == WhenBusy::kSkip) {
    return InvalidError(
        "a delta builds on the push before it, so none can be skipped; call push(), "
        "or leave out when_busy=\"skip\"");
  }
  EMA_RETURN_IF_ERROR(GoBackFor(push));
  EMA_RETURN_IF_ERROR(teaching_.CatchUp(*run_));
  EMA_ASSIGN_OR_RETURN(PushHeader header, run_->HeaderFor(push));
  if (header.step == header.previous_step) {
    if (header.step == 0 && !std::exchange(warned_of_step_zero_, true)) {
      notify_(Notice::Kind::kWarning,
              "a push of step 0 is ignored, since that step is the registration; count from 1");
    }
    run_->queue().Submit(RepeatJob{std::move(header)});
    return run_->Collect();
  }
  header.times = meter_.times();
  const bool due = std::ranges::any_of(options_.tracks, [&](const TrackSpec& track) {
    return track.schedule.IsDue(header.previous_step, header.step);
  });
  if (deltas != nullptr) {
    EMA_RETURN_IF_ERROR(capturer_.EndLoan());
    // The sum has one slot.
    EMA_RETURN_IF_ERROR(long_wait_.Time(LongWait::For::kSlot, [&](const Patience& patience) {
      return run_->queue().AwaitDone(nullptr, patience);
    }));
  } else {
    capturer_.sum().Restart();
  }
  if (deltas != nullptr || due) {
    EMA_RETURN_IF_ERROR(capturer_.LookAtModel());
    EMA_RETURN_IF_ERROR(constants_.CheckSome());
  }
  EMA_RETURN_IF_ERROR(teaching_.Look(header));
  if (deltas != nullptr) EMA_RETURN_IF_ERROR(capturer_.sum().Add(*deltas));
  // A teacher that cannot be written does not cost the step. Deltas cannot be taken back.
  absl::Status status = teaching_.WriteBefore(header, *run_);
  if (absl::IsCancelled(status) && deltas == nullptr) return status;
  if (due && deltas != nullptr) {
    capturer_.SubmitSum(header, *run_, teaching_.CastsFor(header, *run_));
  } else if (due) {
    EMA_RETURN_IF_ERROR(capturer_.Capture(header, *run_, teaching_.CastsFor(header, *run_)));
  }
  if (due) run_->set_last_due(header.step);
  run_->Accept(header);
  if (absl::IsCancelled(status)) return status;
  absl::Status after = teaching_.WriteAfter(header, *run_);
  if (absl::IsCancelled(after)) return after;
  status.Update(after);
  return status.ok() ? run_->Collect() : status;
}

absl::Status LiveTracker::Teach(const std::shared_ptr<WeightSource>& teacher,
                                const TeachOptions& options) {
  if (run_) EMA_RETURN_IF_ERROR(run_->AwaitDaemonThatIsBack());
  EMA_RETURN_IF_ERROR(Wait());
  return teaching_.Add(teacher, options, *run_);
}

absl::Status LiveTracker::Drain() {
  EMA_RETURN_IF_ERROR(capturer_.EndLoanForWait());
  return run_ ? run_->Drain() : absl::OkStatus();
}

absl::Status LiveTracker::Wait() {
  EMA_RETURN_IF_ERROR(SettleDoubt());
  EMA_RETURN_IF_ERROR(unregistered_);
  EMA_RETURN_IF_ERROR(Drain());
  EMA_RETURN_IF_ERROR(SettleDoubt());  // The daemon may have been out of reach until now.
  EMA_RETURN_IF_ERROR(teaching_.CatchUp(*run_));
  return run_->Collect();
}

absl::StatusOr<Snapshot> LiveTracker::GetSnapshot(const std::string& track) {
  if (run_) EMA_RETURN_IF_ERROR(run_->AwaitDaemonThatIsBack());
  EMA_RETURN_IF_ERROR(Wait());
  return run_->GetSnapshot([&] {
    return client_.GetSnapshot(
        options_.name, {.selection = {track}, .tracker_id = run_->session().welcome().tracker_id});
  });
}

absl::Status LiveTracker::CheckFrozen() {
  if (!constants_.any()) return absl::OkStatus();
  const absl::Status fits = model_.Refresh();
  if (fits.ok()) return constants_.CheckAll();
  return absl::IsCancelled(fits) ? fits : absl::OkStatus();  // A push reports all else.
}

absl::StatusOr<TrackerState> LiveTracker::SaveState() {
  if (run_) EMA_RETURN_IF_ERROR(run_->AwaitDaemonThatIsBack());
  EMA_RETURN_IF_ERROR(SettleDoubt());
  TrackerState state{pushed().step, pushed().samples};
  for (const TrackSpec& track : options_.tracks) {
    EMA_ASSIGN_OR_RETURN(Snapshot snapshot, GetSnapshot(track.name));
    state.tracks.push_back({std::move(snapshot), ScheduleText(track.schedule)});
  }
  WarnIfLastWasSkipped();
  return state;
}

void LiveTracker::WarnIfLastWasSkipped() const {
  if (!run_ || !run_->last_if_skipped()) return;
  notify_(Notice::Kind::kWarning,
          absl::StrCat("the last push, of step ", run_->last_if_skipped()->step,
                       ", was skipped because the daemon was busy, so the average lacks those "
                       "weights. An open Tracker takes them in with wait() and a push of the same "
                       "step"));
}

absl::StatusOr<std::shared_ptr<const Mapping>> LiveTracker::BorrowSlot() {
  EMA_RETURN_IF_ERROR(capturer_.EndLoan());
  EMA_RETURN_IF_ERROR(Drain());
  capturer_.sum().LetGoOfLastPush();
  return capturer_.BorrowSlot();
}

absl::Status LiveTracker::WaitAtEnd() {
  EMA_RETURN_IF_ERROR(SettleDoubt());
  if (!run_) return absl::OkStatus();
  EMA_RETURN_IF_ERROR(Drain());
  const bool known = run_->has_told_failure();
  const absl::Status status = run_->Collect();
  return known ? absl::OkStatus() : status;
}

absl::Status LiveTracker::EndRun(bool failed) {
  if (!run_) return absl::OkStatus();
  if (!failed) WarnIfLastWasSkipped();
  capturer_.RevokeLoan();          // One is left only if the wait before this has failed.
  meter_.Collect().IgnoreError();  // A GPU that has failed does not keep the run from ending.
  return run_->End(failed, meter_.times());
}

absl::Status LiveTracker::Close(bool failed) {
  absl::Status status = WaitAtEnd();
  if (!absl::IsCancelled(status)) {
    // Its error names the lost steps, if there are any.
    absl::Status ended = EndRun(failed);
    if (absl::IsUnavailable(ended) || status.ok()) status = std::move(ended);
  }
  if (absl::IsCancelled(status) && run_ && run_->HasStepsAtRisk()) {
    notify_(
        Notice::Kind::kNotDurable,
        absl::StrCat("close() was interrupted, so its run may count as crashed, and the average "
                     "may lack the last of the steps up to ",
                     pushed().step));
  }
  run_.reset();
  status.Update(capturer_.Close());
  return status;
}

absl::Status LiveTracker::LoadState(const TrackerState& state) {
  ++loads_;
  EMA_RETURN_IF_ERROR(SettleDoubt());
  EMA_RETURN_IF_ERROR(Drain());
  EMA_RETURN_IF_ERROR(capturer_.EndLoan());
  EMA_RETURN_IF_ERROR(model_.Refresh());
  EMA_ASSIGN_OR_RETURN(InitialState initial,
                       FromSavedState(state, model_.manifest(), options_, notify_));
  EMA_RETURN_IF_ERROR(Reload(initial, model_));
  // A state with no schedule was made elsewhere, where averaging may have rounded frozen values.
  if (!state.tracks.front().schedule.empty()) constants_.Expect(state.tracks.front().snapshot);
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::string>> LiveTracker::Refresh() {
  ++loads_;
  if (run_) EMA_RETURN_IF_ERROR(run_->AwaitDaemonThatIsBack());
  EMA_RETURN_IF_ERROR(SettleDoubt());
  EMA_RETURN_IF_ERROR(capturer_.EndLoan());
  std::vector<std::string> names;
  if (const absl::Status fits = model_.Refresh(); !absl::IsFailedPrecondition(fits)) {
    EMA_RETURN_IF_ERROR(fits);
    // The shards of a model could not agree on this, and must all start a run or none.
    if (!run_ || options_.shard.count > 1) return names;
    EMA_ASSIGN_OR_RETURN(const std::vector<size_t> written, constants_.FindWritten());
    if (written.empty()) return names;
    for (const size_t tensor : written) names.push_back(model_.manifest()[tensor].name);
  }
  EMA_ASSIGN_OR_RETURN(const TrackedModel changed, model_.Rebuilt());
  if (names.empty()) names = NamesThatDiffer(model_.manifest(), changed.manifest());
  if (!run_) {  // There is no average yet.
    EMA_RETURN_IF_ERROR(capturer_.ReplaceManifest(changed.manifest()));
    return names;
  }
  EMA_ASSIGN_OR_RETURN(const TrackerState state, SaveState());
  EMA_ASSIGN_OR_RETURN(InitialState initial,
                       FromChangedModel(state, changed, options_.shadow_dtype));
  const bool needed_step = run_->needs_step();
  EMA_RETURN_IF_ERROR(Reload(initial, changed));
  run_->set_needs_step(needed_step);
  EMA_RETURN_IF_ERROR(constants_.CheckSome());
  return names;
}

absl::Status LiveTracker::Reload(InitialState& initial, const TrackedModel& model) {
  const std::string& job = options_.shard.job_id;
  initial.run_id = job.empty() ? absl::StrCat(absl::Hex(RandomId(), absl::kZeroPad16))
                               : absl::StrCat(job, "-", loads_);
  initial.call_id = RandomId();
  Load load{initial.call_id, initial.run_id};
  if (&model != &model_) load.manifest = model.manifest();
  const uint64_t replaced = run_ ? run_->session().welcome().tracker_id : 0;
  absl::StatusOr<std::unique_ptr<Session>> session =
      Session::Open(client_, options_, model, initial, replaced, notify_);
  if (session.ok()) return TakeRun(*std::move(session), load.manifest);
  // After any other error the daemon has answered.
  if (absl::IsUnavailable(session.status()) || absl::IsCancelled(session.status())) {
    doubt_ = std::move(load);
  }
  return session.status();
}

absl::Status LiveTracker::TakeRun(std::unique_ptr<Session> session,
                                  const std::optional<Manifest>& manifest) {
  run_ = std::make_unique<TrainerRun>(std::move(session), options_, notify_);
  unregistered_ = absl::OkStatus();
  doubt_.reset();
  absl::Status status = manifest ? capturer_.ReplaceManifest(*manifest) : absl::OkStatus();
  model_.AdoptRules(run_->session().welcome().rules);
  // A job may load its weights after their average.
  constants_.Restart();
  teaching_.Restart();
  capturer_.sum().Restart();
  return status;
}

absl::StatusOr<bool> LiveTracker::HasTakenEffect(const Load& load) {
  const Patience patience = PatienceOf(options_.client);
  EMA_RETURN_IF_ERROR(Session::GiveUp(client_, load.call_id, patience));
  // Such a run has no trainer, once the daemon has seen the end of its connection.
  absl::StatusOr<ModelStats> stats;
  const absl::Status ended = Await(patience, [&] {
    stats = client_.Stats(options_.name);
    if (!stats.ok() || stats->run_id != load.run_id || stats->state != RunState::kRunning) {
      return true;
    }
    std::this_thread::sleep_for(kWaitSlice);
    return false;
  });
  if (IsTimeout(ended) || absl::IsNotFound(stats.status())) return false;
  EMA_RETURN_IF_ERROR(ended);
  EMA_RETURN_IF_ERROR(stats.status());
  return stats->run_id == load.run_id;
}

absl::Status LiveTracker::SettleDoubt() {
  if (!doubt_ || (run_ && run_->queue().state() == ConnectionState::kOutage))
    return absl::OkStatus();
  EMA_RETURN_IF_ERROR(Drain());
  const absl::StatusOr<bool> taken = HasTakenEffect(*doubt_);
  if (absl::IsUnavailable(taken.status())) {
    if (run_ && IsTimeout(taken.status())) run_->queue().NoteOutage(taken.status());
    return absl::OkStatus();
  }
  EMA_RETURN_IF_ERROR(taken.status());
  if (!*taken) {
    doubt_.reset();
    return absl::OkStatus();
  }
  const std::optional<Manifest> manifest = doubt_->manifest;
  TrackerOptions resuming = options_;
  resuming.if_exists = IfExists::kResume;
  EMA_ASSIGN_OR_RETURN(
      std::unique_ptr<Session> session,
      Session::Open(client_, resuming, model_, {manifest.value_or(model_.manifest())}, 0, notify_));
  absl::Status status = TakeRun(std::move(session), manifest);
  run_->set_needs_step(false);
  notify_(
      Notice::Kind::kWarning,
      absl::StrCat("the ", manifest ? "refresh" : "load_state_dict",
                   " that was cut short had reached the daemon, so the average goes on from it, "
                   "at step ",
                   pushed().step));
  return status;
}

}  // namespace ema
