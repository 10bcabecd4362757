#include "server/storage/checkpoint/model_checkpoints.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "common/base/status.h"
#include "common/os/process_limits.h"
#include "common/tensor/shards.h"
#include "server/log/log.h"

namespace ema {
namespace {

// A new run is often replaced at once, by the state that its trainer loads.
constexpr double kNewRunSeconds = 10;
// After a failure, the wait doubles from the one to the other.
constexpr double kFirstRetrySeconds = 1;
constexpr double kLongestRetrySeconds = 60;

constexpr const char* kNewCheckpoint = "checkpoint";

bool IsSameVersion(const RunMark& a, const RunMark& b) {
  return !a.version.owner_before(b.version) && !b.version.owner_before(a.version);
}

bool IsSameTrainerAndState(const RunMark& a, const RunMark& b) {
  return a.identity.tracker_id == b.identity.tracker_id && a.state == b.state;
}

bool IsSame(const RunMark& a, const RunMark& b) {
  return IsSameVersion(a, b) && IsSameTrainerAndState(a, b) && a.last_step == b.last_step;
}

absl::StatusOr<std::shared_ptr<Model>> Install(Registry& registry,
                                               const ModelFolder::Loaded& loaded, bool on_host) {
  Registration run = loaded.checkpoint.manifest.run;
  run.restored = loaded.checkpoint.manifest.state;
  if (on_host) run.device = "cpu";
  const auto admitted = registry.Admit(run);
  const absl::Status status =
      admitted.ok() ? registry.Install(run, std::get<Placement>(*admitted), loaded.version).status()
                    : admitted.status();
  if (status.ok()) return registry.Find(run.name);
  if (run.device == "cpu") return WithContext(status, loaded.checkpoint.path);
  Log(LogLevel::kWarning, "restoring_to_host", {{"model", run.name}, {"reason", status.message()}});
  return Install(registry, loaded, /*on_host=*/true);
}

}  // namespace

absl::StatusOr<std::shared_ptr<Model>> FindToSave(const Registry& registry,
                                                  const std::string& name) {
  EMA_ASSIGN_OR_RETURN(std::shared_ptr<Model> model, registry.Find(name));
  if (!model->run().Mark().transient) return model;
  return InvalidError("it is transient, and so has no checkpoints");
}

ModelCheckpoints::ModelCheckpoints(Shared& shared, std::string name, ModelFolder folder)
    : shared_(shared),
      name_(std::move(name)),
      is_shard_(ShardName::Parse(name_).count > 1),
      folder_(std::move(folder)) {}

absl::StatusOr<std::shared_ptr<ModelCheckpoints>> ModelCheckpoints::Restore(Shared& shared,
                                                                            const std::string& path,
                                                                            ThreadPool& threads) {
  const Stopwatch time;
  ModelFolder folder(shared.state, path, shared.options.retention);
  std::vector<std::string> damage;
  const auto loaded = folder.Load(shared.registry.devices().host(), threads, damage);
  for (const std::string& text : damage)
    Log(LogLevel::kWarning, "checkpoint_damaged", {{"error", text}});
  EMA_RETURN_IF_ERROR(loaded.status());
  if (!loaded->has_value()) {
    if (damage.empty()) return nullptr;
    return absl::DataLossError(path + " has no checkpoint that is whole");
  }
  EMA_ASSIGN_OR_RETURN(const std::shared_ptr<Model> model,
                       Install(shared.registry, **loaded, shared.options.read_only));
  folder.Adopt(**loaded);
  const auto last = std::make_shared<const Last>(Last{(*loaded)->checkpoint, model->run().Mark()});
  const CheckpointManifest& manifest = last->checkpoint.manifest;
  if (last->mark.archived) shared.archiver.Of(manifest.run.name)->Load();
  Log(LogLevel::kInfo, "restored",
      {{"model", manifest.run.name},
       {"run_id", manifest.run.recovery->run_id},
       {"step", manifest.step()},
       {"state", RunStateName(manifest.state)},
       {"bytes", manifest.bytes()},
       {"seconds", time.Seconds()},
       {"path", last->checkpoint.path}});
  auto restored = std::make_shared<ModelCheckpoints>(shared, manifest.run.name, std::move(folder));
  const MutexLock disk(restored->disk_);
  restored->NoteSteps();
  const MutexLock lock(restored->mutex_);
  restored->last_ = last;
  restored->restored_ = last->mark;
  restored->ProgressOf(last->mark);
  return restored;
}

ModelCheckpoints::Progress& ModelCheckpoints::ProgressOf(const RunMark& run) {
  if (progress_.run_id != run.identity.run_id) progress_ = {run.identity.run_id};
  return progress_;
}

std::shared_ptr<const ModelCheckpoints::Last> ModelCheckpoints::Newest() const {
  const MutexLock lock(mutex_);
  return last_;
}

ModelCheckpoints::Need ModelCheckpoints::NeedOf(const RunMark& now) {
  const MutexLock lock(mutex_);
  const Progress& progress = ProgressOf(now);
  const RunMark& last = last_->mark;
  if (IsSame(now, last)) return Need::kNone;
  const bool has_one = last.identity.run_id == progress.run_id;
  const bool has_changed =
      has_one ? !IsSameTrainerAndState(now, last) : now.state != RunState::kRunning;
  const Need due = has_changed ? Need::kNow : Need::kSoon;
  if (progress.retry_seconds > 0) {
    return progress.since_failed.Seconds() >= progress.retry_seconds ? due : Need::kLater;
  }
  const double waited = progress.since_saved.Seconds();
  const bool is_time = (shared_.options.seconds > 0 && waited >= shared_.options.seconds) ||
                       (!has_one && waited >= kNewRunSeconds);
  return has_changed || is_time ? due : Need::kLater;
}

bool ModelCheckpoints::IsBackingOff() const {
  const MutexLock lock(mutex_);
  return progress_.since_failed.Seconds() < progress_.retry_seconds;
}

bool ModelCheckpoints::IsAsRestored(const RunMark& now) const {
  const MutexLock lock(mutex_);
  return IsSameVersion(now, restored_);
}

void ModelCheckpoints::NoteSteps() {
  if (!is_shard_) return;
  absl::StatusOr<RunCheckpoints> listed = folder_.ListRun();
  if (listed.ok()) shared_.shard_steps.Set(name_, *std::move(listed));
}

absl::Status ModelCheckpoints::Rotate() {
  const auto rotate = [folder = &folder_](const std::set<std::string>& needed) {
    return CatchBadAlloc([&] { return folder->Rotate(needed); });
  };
  if (!is_shard_) return rotate({});
  const MutexLock one_at_a_time(shared_.rotating);
  NoteSteps();
  absl::Status status = rotate(shared_.shard_steps.Needed(name_));
  NoteSteps();
  return status;
}

absl::StatusOr<ModelCheckpoints::Written> ModelCheckpoints::Write(ModelFolder& folder, Model& model,
                                                                  Source source) const {
  const std::shared_ptr<const Last> last = Newest();
  const auto is_there = [&](const RunMark& mark) {
    // Shards are matched by the step that was answered, so a checkpoint of one keeps its own.
    return IsSameVersion(mark, last->mark) &&
           (!is_shard_ || mark.last_step == last->mark.last_step) && folder.Has(last->checkpoint);
  };
  if (source.is_exact) {
    const RunMark& pinned = source.run->mark;
    const std::string& run_id = pinned.identity.run_id;
    if (is_there(pinned)) return Written{last};
    if (run_id != model.run().Mark().identity.run_id ||
        (run_id == last->mark.identity.run_id && pinned.last_step < last->mark.last_step)) {
      return absl::AbortedError("it has gone on past the step that was reserved");
    }
  } else if (const SavedRun now = model.pins().Describe(); is_there(now.mark)) {
    if (IsSame(now.mark, last->mark)) return Written{last};
    const auto amended = std::make_shared<Last>(Last{last->checkpoint, now.mark});
    amended->checkpoint.manifest.run = now.registration;
    amended->checkpoint.manifest.state = now.mark.state;
    EMA_RETURN_IF_ERROR(folder.Amend(amended->checkpoint));
    return Written{amended, "checkpoint_amended"};
  } else if (source.run != nullptr && is_there(source.run->mark)) {
    return Written{last};
  }
  EMA_ASSIGN_OR_RETURN(SavedRun run, source.run != nullptr ? *source.run : model.pins().Capture());
  shared_.registry.RequestTending();
  absl::StatusOr<Checkpoint> written;
  const auto write = [&](const std::atomic<bool>& cancel) {
    written = folder.Write({std::move(run.registration), run.mark.state}, run.version, cancel);
  };
  shared_.at_rest ? write(/*cancel=*/false) : RunGently([&] { write(shared_.interrupted); });
  EMA_RETURN_IF_ERROR(written.status());
  return Written{std::make_shared<Last>(Last{*std::move(written), run.mark}), kNewCheckpoint};
}

bool ModelCheckpoints::SaveEarliest(const std::shared_ptr<Model>& model, int64_t step) {
  const std::shared_ptr<const SavedRun> run = shared_.backlog.Begin(model, step);
  if (!run) return false;
  // A disk that fails keeps no memory pinned. A write that a stop has cut short is made again.
  if (!IsBackingOff() && absl::IsCancelled(SaveOne(*model, {run.get(), true}).status())) {
    return false;
  }
  shared_.backlog.Finish(model);
  return true;
}

void ModelCheckpoints::SaveFromBacklog() {
  const MutexLock disk(disk_);
  const absl::StatusOr<std::shared_ptr<Model>> model = FindToSave(shared_.registry, name_);
  if (model.ok()) SaveEarliest(*model, std::numeric_limits<int64_t>::max());
}

absl::StatusOr<Durable> ModelCheckpoints::Save(const SavedRun* pinned) {
  const MutexLock disk(disk_);
  EMA_ASSIGN_OR_RETURN(const std::shared_ptr<Model> model, FindToSave(shared_.registry, name_));
  Source source{pinned, /*is_exact=*/pinned != nullptr};
  // Checkpoints are written in the order of their steps. So the step is settled first, or a
  // multiple could come while the backlog is being written, and be passed over.
  absl::StatusOr<SavedRun> newest;
  if (pinned == nullptr && shared_.options.steps > 0 && !shared_.at_rest &&
      model->run().is_training()) {
    newest = CatchBadAlloc([&] { return model->pins().Capture(); });
    if (newest.ok()) source.run = &*newest;
  }
  const int64_t step = (source.run != nullptr ? source.run->mark : model->run().Mark()).last_step;
  while (SaveEarliest(model, step)) {
  }
  return SaveOne(*model, source);
}

absl::StatusOr<Durable> ModelCheckpoints::SaveOne(Model& model, Source source) {
  const Stopwatch time;
  NoteIfLost();
  absl::StatusOr<Written> written =
      CatchBadAlloc([&, folder = &folder_] { return Write(*folder, model, source); });
  if (written.ok() && written->event == kNewCheckpoint) {
    if (const absl::Status rotated = Rotate(); !rotated.ok()) {
      Log(LogLevel::kWarning, "rotation_failed", {{"model", name_}, {"error", rotated.message()}});
    }
  }
  shared_.registry.RequestTending();
  absl::Status status = written.status();
  // The daemon is stopping, or the model is being replaced. Neither is the disk's fault.
  if (absl::IsCancelled(status) || absl::IsAborted(status)) return status;

  shared_.archiver.Flush(name_);
  const RunMark mark = model.run().Mark();
  if (!status.ok()) {
    Log(LogLevel::kError, "checkpoint_failed", {{"model", name_}, {"error", status.message()}});
    const MutexLock lock(mutex_);
    Progress& progress = ProgressOf(mark);
    ++progress.failures;
    progress.error = std::string(status.message());
    progress.since_failed = Stopwatch();
    progress.retry_seconds =
        std::clamp(2 * progress.retry_seconds, kFirstRetrySeconds, kLongestRetrySeconds);
    // These two would be taken to be about the model.
    const bool misleads = absl::IsNotFound(status) || absl::IsAlreadyExists(status);
    return misleads ? absl::InternalError(progress.error) : status;
  }
  const auto& [path, manifest] = written->last->checkpoint;
  if (written->event != nullptr) {
    Log(LogLevel::kInfo, written->event,
        {{"model", name_},
         {"step", manifest.step()},
         {"state", RunStateName(manifest.state)},
         {"bytes", manifest.bytes()},
         {"seconds", time.Seconds()},
         {"path", path}});
  }
  const MutexLock lock(mutex_);
  last_.swap(written->last);  // The old manifest is freed outside the lock.
  Progress& progress = ProgressOf(mark);
  if (written->event == kNewCheckpoint) {
    ++progress.checkpoints;
    progress.seconds = time.Seconds();
  }
  progress.since_saved = Stopwatch();
  progress.retry_seconds = 0;
  progress.error.clear();
  return Durable{name_, manifest.step(), manifest.bytes()};
}

absl::StatusOr<ModelFolder::Loaded> ModelCheckpoints::LoadEarlier(const RunMark& now, int64_t step,
                                                                  bool within_budget) {
  EMA_ASSIGN_OR_RETURN(const RunCheckpoints run, folder_.ListRun());
  const auto found = run.paths.find(step);
  if (run.run_id != now.identity.run_id || found == run.paths.end()) {
    NoteSteps();
    return StepError("its run has no checkpoint of step ", step);
  }
  absl::StatusOr<ModelFolder::Loaded> loaded =
      folder_.LoadEarlier(found->second, shared_.registry.devices().host(), within_budget);
  if (absl::IsDataLoss(loaded.status())) {
    Log(LogLevel::kWarning, "checkpoint_damaged", {{"error", loaded.status().message()}});
    NoteSteps();
  }
  return loaded;
}

absl::StatusOr<std::shared_ptr<const SavedRun>> ModelCheckpoints::Load(Model& model, int64_t step) {
  const MutexLock disk(disk_);
  // Another reader may have had it read meanwhile.
  if (std::shared_ptr<const SavedRun> shared = model.pins().FindPinned(step)) return shared;
  RunMark mark = model.run().Mark();
  EMA_ASSIGN_OR_RETURN(ModelFolder::Loaded loaded, LoadEarlier(mark, step, /*within_budget=*/true));
  mark.step = loaded.version.step();
  mark.last_step = step;
  mark.version.reset();
  auto run = std::make_shared<const SavedRun>(
      SavedRun{mark, std::move(loaded.checkpoint.manifest.run), std::move(loaded.version)});
  model.pins().Share(run);
  return run;
}

absl::Status ModelCheckpoints::GoBack(uint64_t tracker_id, int64_t step) {
  const MutexLock disk(disk_);
  EMA_ASSIGN_OR_RETURN(std::shared_ptr<Model> model, FindToSave(shared_.registry, name_));
  const RunMark now = model->run().Mark();
  if (now.identity.tracker_id != tracker_id) {
    return absl::PermissionDeniedError("another trainer has taken it over");
  }
  EMA_ASSIGN_OR_RETURN(ModelFolder::Loaded loaded, LoadEarlier(now, step, /*within_budget=*/false));
  // With the trainer that the checkpoint names, it could not take the place of the present one.
  loaded.checkpoint.manifest.run.recovery = now.identity;
  EMA_ASSIGN_OR_RETURN(model, Install(shared_.registry, loaded, /*on_host=*/false));
  Log(LogLevel::kWarning, "went_back", {{"model", name_}, {"step", step}, {"from", now.last_step}});
  // If that fails, the run counts as having no checkpoint, and so gets a new one.
  auto last = std::make_shared<Last>();
  if (folder_.Promote(loaded.checkpoint).ok()) {
    folder_.Adopt(loaded);
    *last = {std::move(loaded.checkpoint), model->run().Mark()};
  }
  NoteSteps();
  const MutexLock lock(mutex_);
  last_ = std::move(last);
  return absl::OkStatus();
}

void ModelCheckpoints::StartAfresh() {
  shared_.shard_steps.Forget(name_);
  const MutexLock lock(mutex_);
  last_ = std::make_shared<Last>();
  progress_ = {};
}

absl::Status ModelCheckpoints::Delete(bool checkpoints) {
  const MutexLock disk(disk_);
  absl::Status deleted = shared_.registry.Delete(name_);
  StartAfresh();
  const auto erase = [folder = &folder_] { return folder->Erase(); };
  const absl::StatusOr<bool> found =
      checkpoints ? shared_.archiver.Of(name_)->Erase(erase) : folder_.MarkDeleted();
  if (found.ok()) return *found ? absl::OkStatus() : deleted;
  return absl::InternalError(absl::StrCat("it is not served now, but the next start may restore ",
                                          "it: ", found.status().message()));
}

absl::Status ModelCheckpoints::MarkIfGone(absl::FunctionRef<void()> forget) {
  if (FindToSave(shared_.registry, name_).ok()) return absl::OkStatus();
  const MutexLock disk(disk_);
  if (FindToSave(shared_.registry, name_).ok()) return absl::OkStatus();
  EMA_RETURN_IF_ERROR(AboutModel(folder_.MarkDeleted().status(), name_));
  StartAfresh();
  forget();
  return absl::OkStatus();
}

bool ModelCheckpoints::IsLost(const Last& last, const absl::Status& claim) const {
  const std::string& path = last.checkpoint.path;
  return !path.empty() && (absl::IsAlreadyExists(claim) || IsRemoved(shared_.state.files(), path));
}

void ModelCheckpoints::NoteIfLost() {
  const std::shared_ptr<const Last> last = Newest();
  if (!IsLost(*last, shared_.state.Claim())) return;
  folder_.ForgetContents();
  NoteSteps();
  Log(LogLevel::kWarning, "checkpoint_lost", {{"model", name_}, {"path", last->checkpoint.path}});
  const MutexLock lock(mutex_);
  last_ = std::make_shared<Last>();
  progress_.error = last->checkpoint.path + " was removed";
  // Not at once, since whoever removes the folder may still be at it.
  progress_.since_failed = Stopwatch();
  progress_.retry_seconds = kFirstRetrySeconds;
}

void ModelCheckpoints::Audit(const absl::Status& claim) {
  const absl::StatusOr<std::shared_ptr<Model>> model = shared_.registry.Find(name_);
  // Without `disk_`, which a long checkpoint may hold.
  if (!model.ok() || !DurableStep((*model)->run().Mark().identity.run_id) ||
      !IsLost(*Newest(), claim))
    return;
  const MutexLock disk(disk_);
  NoteIfLost();
}

std::optional<int64_t> ModelCheckpoints::DurableStep(const std::string& run_id) const {
  const MutexLock lock(mutex_);
  return last_->mark.identity.run_id == run_id ? std::optional(last_->mark.step) : std::nullopt;
}

void ModelCheckpoints::Describe(ModelStats& stats) const {
  const MutexLock lock(mutex_);
  if (last_->mark.identity.run_id == stats.run_id) stats.durable_step = last_->mark.step;
  if (progress_.run_id != stats.run_id) return;
  stats.checkpoints = progress_.checkpoints;
  stats.checkpoint_failures = progress_.failures;
  stats.checkpoint_error = progress_.error;
  stats.last_checkpoint_seconds = progress_.seconds;
}

}  // namespace ema
