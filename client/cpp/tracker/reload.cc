// The methods of LiveTracker that put another run in the place of the present one.

#include <thread>
#include <utility>

#include "client/cpp/session/initial_state.h"
#include "client/cpp/tracker/live_tracker.h"
#include "common/base/random_id.h"
#include "common/base/status.h"

namespace ema {

absl::Status LiveTracker::LoadState(const TrackerState& state) {
  ++loads_;
  EMA_RETURN_IF_ERROR(SettleDoubt());
  EMA_RETURN_IF_ERROR(Drain());
  lending_->CancelTrial();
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
  EMA_RETURN_IF_ERROR(AwaitDaemonThatIsBack());
  EMA_RETURN_IF_ERROR(SettleDoubt());
  EMA_RETURN_IF_ERROR(EndLoan());
  std::vector<std::string> names;
  if (const absl::Status fits = model_.Refresh(); !absl::IsFailedPrecondition(fits)) {
    EMA_RETURN_IF_ERROR(fits);
    // The shards of a model could not agree on this, and must all start a run or none.
    if (!sender_ || options_.shard.count > 1) return names;
    EMA_ASSIGN_OR_RETURN(const std::vector<size_t> written, constants_.FindWritten());
    if (written.empty()) return names;
    for (const size_t tensor : written) names.push_back(model_.manifest()[tensor].name);
  }
  EMA_ASSIGN_OR_RETURN(const TrackedModel changed, model_.Rebuilt());
  if (names.empty()) names = NamesThatDiffer(model_.manifest(), changed.manifest());
  if (!sender_) {  // There is no average yet.
    EMA_RETURN_IF_ERROR(TakeManifest(changed.manifest()));
    return names;
  }
  EMA_ASSIGN_OR_RETURN(const TrackerState state, SaveState());
  EMA_ASSIGN_OR_RETURN(InitialState initial,
                       FromChangedModel(state, changed, options_.shadow_dtype));
  const bool needed_step = needs_step_;
  EMA_RETURN_IF_ERROR(Reload(initial, changed));
  needs_step_ = needed_step;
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
  const uint64_t replaced = sender_ ? sender_->session().welcome().tracker_id : 0;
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
  const Session::Welcome& welcome = session->welcome();
  last_step_ = welcome.step;
  last_samples_ = welcome.samples;
  needs_step_ = welcome.resumed;
  unregistered_ = lasting_failure_ = absl::OkStatus();
  doubt_.reset();
  sender_ = std::make_unique<Sender>(std::move(session), options_.client.timeout);
  absl::Status status = manifest ? TakeManifest(*manifest) : absl::OkStatus();
  model_.AdoptRules(welcome.rules);
  // A job may load its weights after their average.
  constants_.Restart();
  sum_->Restart();
  return status;
}

absl::Status LiveTracker::TakeManifest(const Manifest& manifest) {
  absl::Status status = lending_->Close();
  model_.Replace(manifest);
  lending_.emplace(model_, pool_, copier_, notify_);
  sum_.emplace(model_, copier_, notify_);
  // The next push reports a model that has changed again.
  if (const absl::Status fits = model_.Refresh(); absl::IsCancelled(fits)) status.Update(fits);
  return status;
}

absl::StatusOr<bool> LiveTracker::HasTakenEffect(const Load& load) {
  const Patience patience{options_.client.timeout, options_.client.check_interrupt};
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
  if (!doubt_ || InOutage()) return absl::OkStatus();
  EMA_RETURN_IF_ERROR(Drain());
  const absl::StatusOr<bool> taken = HasTakenEffect(*doubt_);
  if (absl::IsUnavailable(taken.status())) {
    if (sender_ && IsTimeout(taken.status())) sender_->NoteOutage(taken.status());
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
  needs_step_ = false;
  notify_(
      Notice::Kind::kWarning,
      absl::StrCat("the ", manifest ? "refresh" : "load_state_dict",
                   " that was cut short had reached the daemon, so the average goes on from it, "
                   "at step ",
                   last_step_));
  return status;
}

}  // namespace ema
