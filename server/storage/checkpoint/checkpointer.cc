#include "server/storage/checkpoint/checkpointer.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "common/base/status.h"
#include "common/base/stopwatch.h"
#include "common/os/process_limits.h"
#include "server/log/log.h"
#include "server/storage/files/version_folder.h"

namespace ema {
namespace {

// A new run is often replaced at once, by the state that its trainer loads.
constexpr double kNewRunSeconds = 10;
// After a failure, the wait doubles from the one to the other.
constexpr double kFirstRetrySeconds = 1;
constexpr double kLongestRetrySeconds = 60;
// A daemon that was killed a moment ago may not have let go yet.
constexpr double kLockSeconds = 2;
// The models are looked at no more often than the one, however fast pushes come, and no less often
// than the other while one is not durable.
constexpr std::chrono::milliseconds kPause(20);
constexpr std::chrono::milliseconds kLongestSleep(500);
constexpr std::chrono::milliseconds kUntilChange = std::chrono::days(1);
// While there is a model, the folder is looked at this often. No notice of a removal would come
// from a network's file system.
constexpr std::chrono::seconds kAuditInterval(1);

bool IsSameVersion(const RunMark& a, const RunMark& b) {
  return !a.version.owner_before(b.version) && !b.version.owner_before(a.version);
}

bool IsSameTrainerAndState(const RunMark& a, const RunMark& b) {
  return a.identity.tracker_id == b.identity.tracker_id && a.state == b.state;
}

bool IsSame(const RunMark& a, const RunMark& b) {
  return IsSameVersion(a, b) && IsSameTrainerAndState(a, b) && a.last_step == b.last_step;
}

absl::Status TurnedOff() {
  return InvalidError("this daemon writes no checkpoints; start it without --no-checkpoints");
}

}  // namespace

// What is known of one name.
struct Checkpointer::Slot {
  // About the run that has the name now.
  struct Progress {
    std::string run_id;
    std::optional<RunMark> durable;
    std::string path;       // Of that checkpoint.
    Stopwatch since_saved;  // Or since the run was first seen.
    Stopwatch since_failed;
    double retry_seconds = 0;
    int64_t checkpoints = 0;
    int64_t failures = 0;
    std::string error;
    double seconds = 0;
  };

  explicit Slot(ModelFolder model_folder) : folder(std::move(model_folder)) {}

  Progress& Of(const RunMark& run) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    if (progress.run_id != run.identity.run_id) progress = {run.identity.run_id};
    return progress;
  }

  // Guards the next three. The model is looked up under it, so checkpoints and deletions reach the
  // disk in the order in which they happened.
  Mutex disk;
  ModelFolder folder;
  Checkpoint last;
  RunMark last_mark;

  Mutex mutex;
  Progress progress ABSL_GUARDED_BY(mutex);
};

Checkpointer::Checkpointer(Registry& registry, FileSystem& files, CheckpointOptions options)
    : registry_(registry),
      options_(std::move(options)),
      state_(files, options_.folder, options_.read_only, options_.prepare_folder),
      archiver_(registry, state_) {}

Checkpointer::~Checkpointer() { Interrupt(); }

std::shared_ptr<Checkpointer::Slot> Checkpointer::SlotOf(const std::string& name) {
  const MutexLock lock(mutex_);
  std::shared_ptr<Slot>& slot = slots_[name];
  if (!slot) {
    slot = std::make_shared<Slot>(ModelFolder(state_, state_.PathOf(name), options_.retention));
  }
  return slot;
}

std::shared_ptr<Checkpointer::Slot> Checkpointer::FindSlot(const std::string& name) const {
  const MutexLock lock(mutex_);
  const auto found = slots_.find(name);
  return found == slots_.end() ? nullptr : found->second;
}

absl::Status Checkpointer::Lock() {
  absl::Status claimed = state_.Claim();
  for (const Stopwatch waited; absl::IsAlreadyExists(claimed); claimed = state_.Claim()) {
    if (waited.Seconds() > kLockSeconds) return absl::FailedPreconditionError(claimed.message());
    std::this_thread::sleep_for(kPause);
  }
  if (!claimed.ok()) {
    Log(LogLevel::kError, "state_folder_unwritable", {{"error", claimed.message()}});
  } else if (state_.IsUnguarded()) {
    Log(LogLevel::kWarning, "state_folder_unlocked",
        {{"folder", state_.path()}, {"reason", "its file system has no locks"}});
  }
  return absl::OkStatus();
}

absl::Status Checkpointer::Start(int threads) {
  if (options_.folder.empty()) return absl::OkStatus();
  if (enabled()) EMA_RETURN_IF_ERROR(Lock());
  if (const absl::StatusOr<int64_t> since = state_.ReadOrder(); since.ok()) {
    registry_.order().Observe(tried_order_ = *since);
  } else {
    Log(LogLevel::kWarning, "order_not_kept", {{"error", since.status().message()}});
  }
  const absl::StatusOr<std::vector<std::string>> paths = state_.ListModels();
  if (!paths.ok()) {
    Log(LogLevel::kError, "restore_failed", {{"error", paths.status().message()}});
  } else if (!paths->empty()) {
    ThreadPool readers(threads);
    for (const std::string& path : *paths) Restore(path, readers);
  }
  if (enabled()) thread_ = std::thread([this] { Run(); });
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<Model>> Checkpointer::Install(const ModelFolder::Loaded& loaded) {
  Registration run = loaded.checkpoint.manifest.run;
  run.restored = loaded.checkpoint.manifest.state;
  if (options_.read_only) run.device = "cpu";
  const auto install = [&]() -> absl::Status {
    EMA_ASSIGN_OR_RETURN(const auto admitted, registry_.Admit(run));
    return registry_.Install(run, std::get<Placement>(admitted), loaded.version).status();
  };
  absl::Status status = install();
  if (!status.ok() && run.device != "cpu") {
    Log(LogLevel::kWarning, "restoring_to_host",
        {{"model", run.name}, {"reason", status.message()}});
    run.device = "cpu";
    status = install();
  }
  EMA_RETURN_IF_ERROR(WithContext(status, loaded.checkpoint.path));
  return registry_.Find(run.name);
}

void Checkpointer::Restore(const std::string& path, ThreadPool& threads) {
  const Stopwatch time;
  const auto slot = std::make_shared<Slot>(ModelFolder(state_, path, options_.retention));
  std::vector<std::string> damage;
  const auto restore = [&]() -> absl::Status {
    const auto loaded = slot->folder.Load(registry_.devices().host(), threads, damage);
    for (const std::string& text : damage) {
      Log(LogLevel::kWarning, "checkpoint_damaged", {{"error", text}});
    }
    EMA_RETURN_IF_ERROR(loaded.status());
    if (!loaded->has_value()) {
      return damage.empty() ? absl::OkStatus()
                            : absl::DataLossError(path + " has no checkpoint that is whole");
    }
    EMA_ASSIGN_OR_RETURN(const std::shared_ptr<Model> model, Install(**loaded));
    slot->folder.Adopt(**loaded);
    if (model->run().Mark().archived) archiver_.Load((*loaded)->checkpoint.manifest.run.name);
    slot->last = (*loaded)->checkpoint;
    slot->last_mark = model->run().Mark();
    const CheckpointManifest& manifest = slot->last.manifest;
    Log(LogLevel::kInfo, "restored",
        {{"model", manifest.run.name},
         {"run_id", manifest.run.recovery->run_id},
         {"step", manifest.step()},
         {"state", RunStateName(manifest.state)},
         {"bytes", manifest.bytes()},
         {"seconds", time.Seconds()},
         {"path", slot->last.path}});
    {
      const MutexLock lock(slot->mutex);
      slot->Of(slot->last_mark).durable = slot->last_mark;
      slot->progress.path = slot->last.path;
    }
    const MutexLock lock(mutex_);
    slots_[manifest.run.name] = slot;
    return absl::OkStatus();
  };
  const absl::Status status = CatchBadAlloc(restore);
  if (status.ok()) return;
  Log(LogLevel::kError, "restore_failed", {{"error", status.message()}});
  const MutexLock lock(mutex_);
  unrestored_[path] = status;
}

absl::StatusOr<Checkpoint> Checkpointer::WriteGently(ModelFolder& folder,
                                                     CheckpointManifest manifest,
                                                     const Version& version) {
  if (at_rest_) return folder.Write(std::move(manifest), version, /*cancel=*/false);
  absl::StatusOr<Checkpoint> written;
  RunGently([&] { written = folder.Write(std::move(manifest), version, interrupted_); });
  return written;
}

absl::StatusOr<const char*> Checkpointer::Write(Slot& slot, Model& model, const SavedRun* pinned) {
  if (pinned != nullptr) {
    const std::string& run_id = pinned->mark.identity.run_id;
    if (IsSameVersion(pinned->mark, slot.last_mark) && slot.folder.Has(slot.last)) return nullptr;
    if (run_id != model.run().Mark().identity.run_id ||
        (run_id == slot.last_mark.identity.run_id && pinned->mark.step < slot.last_mark.step)) {
      return absl::AbortedError("it has gone on past the step that was reserved");
    }
  } else if (const SavedRun now = model.pins().Describe();
             IsSameVersion(now.mark, slot.last_mark) && slot.folder.Has(slot.last)) {
    if (IsSame(now.mark, slot.last_mark)) return nullptr;
    Checkpoint amended = slot.last;
    amended.manifest.run = now.registration;
    amended.manifest.state = now.mark.state;
    EMA_RETURN_IF_ERROR(slot.folder.Amend(amended));
    slot.last = std::move(amended);
    slot.last_mark = now.mark;
    return "checkpoint_amended";
  }
  {
    EMA_ASSIGN_OR_RETURN(SavedRun run, pinned != nullptr ? *pinned : model.pins().Capture());
    registry_.RequestTending();
    EMA_ASSIGN_OR_RETURN(
        slot.last,
        WriteGently(slot.folder, {std::move(run.registration), run.mark.state}, run.version));
    slot.last_mark = run.mark;
  }
  if (const absl::Status rotated = slot.folder.Rotate(); !rotated.ok()) {
    Log(LogLevel::kWarning, "rotation_failed",
        {{"model", slot.last.manifest.run.name}, {"error", rotated.message()}});
  }
  return "checkpoint";
}

absl::StatusOr<Checkpointer::Durable> Checkpointer::Save(const std::string& name,
                                                         const SavedRun* pinned) {
  if (!enabled()) return TurnedOff();
  const auto find = [&]() -> absl::StatusOr<std::shared_ptr<Model>> {
    EMA_ASSIGN_OR_RETURN(std::shared_ptr<Model> model, registry_.Find(name));
    if (model->run().Mark().transient)
      return InvalidError("it is transient, and so has no checkpoints");
    return model;
  };
  EMA_RETURN_IF_ERROR(find().status());  // So that a stray name gets no slot.
  const std::shared_ptr<Slot> slot = SlotOf(name);
  const MutexLock disk(slot->disk);
  EMA_ASSIGN_OR_RETURN(const std::shared_ptr<Model> model, find());
  const Stopwatch time;
  NoteIfLost(*slot);
  const absl::StatusOr<const char*> event =
      CatchBadAlloc([&] { return Write(*slot, *model, pinned); });
  registry_.RequestTending();
  // The daemon is stopping, or the model is being replaced. Neither is the disk's fault.
  if (absl::IsCancelled(event.status()) || absl::IsAborted(event.status())) return event.status();

  archiver_.Flush(name);
  const RunMark mark = model->run().Mark();
  const CheckpointManifest& manifest = slot->last.manifest;
  if (!event.ok()) {
    Log(LogLevel::kError, "checkpoint_failed",
        {{"model", name}, {"error", event.status().message()}});
  } else if (*event != nullptr) {
    Log(LogLevel::kInfo, *event,
        {{"model", name},
         {"step", manifest.step()},
         {"state", RunStateName(manifest.state)},
         {"bytes", manifest.bytes()},
         {"seconds", time.Seconds()},
         {"path", slot->last.path}});
  }
  const MutexLock lock(slot->mutex);
  Slot::Progress& progress = slot->Of(mark);
  if (!event.ok()) {
    ++progress.failures;
    progress.error = std::string(event.status().message());
    progress.since_failed = Stopwatch();
    progress.retry_seconds =
        std::clamp(2 * progress.retry_seconds, kFirstRetrySeconds, kLongestRetrySeconds);
    // These two would be taken to be about the model.
    const bool misleads = absl::IsNotFound(event.status()) || absl::IsAlreadyExists(event.status());
    return misleads ? absl::InternalError(progress.error) : event.status();
  }
  if (*event != nullptr && absl::string_view(*event) == "checkpoint") {
    ++progress.checkpoints;
    progress.seconds = time.Seconds();
  }
  progress.durable = slot->last_mark;
  progress.path = slot->last.path;
  progress.since_saved = Stopwatch();
  progress.retry_seconds = 0;
  progress.error.clear();
  return Durable{name, manifest.step(), manifest.bytes()};
}

absl::StatusOr<std::vector<Checkpointer::Durable>> Checkpointer::SaveAll() {
  if (!enabled()) return TurnedOff();
  std::vector<std::string> names;
  for (const auto& [name, model] : registry_.All()) {
    if (!model->run().Mark().transient) names.push_back(name);
  }
  std::vector<Durable> saved;
  absl::Status status;
  for (const std::string& name : names) {
    absl::StatusOr<Durable> durable = Save(name);
    if (durable.ok()) {
      saved.push_back(*std::move(durable));
    } else if (!absl::IsNotFound(durable.status())) {
      status.Update(AboutModel(durable.status(), name));
    }
  }
  status.Update(ForgetTheGone());
  EMA_RETURN_IF_ERROR(status);
  return saved;
}

absl::Status Checkpointer::Delete(const std::string& name, bool checkpoints) {
  if (!enabled()) return registry_.Delete(name);
  EMA_RETURN_IF_ERROR(ValidateName("model", name));
  const std::shared_ptr<Slot> slot = SlotOf(name);
  const MutexLock disk(slot->disk);
  absl::Status deleted = registry_.Delete(name);
  slot->last = {};
  slot->last_mark = {};
  absl::StatusOr<bool> found;
  if (checkpoints) {
    archiver_.Erase(name, [&] { found = slot->folder.Erase(); });
  } else {
    found = slot->folder.MarkDeleted();
  }
  if (!found.ok()) {
    return absl::InternalError(absl::StrCat("it is not served now, but the next start may restore ",
                                            "it: ", found.status().message()));
  }
  const MutexLock lock(mutex_);
  unrestored_.erase(state_.PathOf(name));
  return *found ? absl::OkStatus() : deleted;
}

ModelStats Checkpointer::StatsOf(const Model& model) const {
  ModelStats stats = model.Stats();
  archiver_.Describe(model, stats);
  const std::shared_ptr<Slot> slot = FindSlot(stats.name);
  if (!slot) return stats;
  const MutexLock lock(slot->mutex);
  const Slot::Progress progress = slot->progress;
  if (progress.run_id != stats.run_id) return stats;
  if (progress.durable) stats.durable_step = progress.durable->step;
  stats.checkpoints = progress.checkpoints;
  stats.checkpoint_failures = progress.failures;
  stats.checkpoint_error = progress.error;
  stats.last_checkpoint_seconds = progress.seconds;
  return stats;
}

std::optional<int64_t> Checkpointer::DurableStep(const std::string& name) const {
  const std::shared_ptr<Slot> slot = FindSlot(name);
  const absl::StatusOr<std::shared_ptr<Model>> model = registry_.Find(name);
  if (!slot || !model.ok()) return std::nullopt;
  const std::string run_id = (*model)->run().Mark().identity.run_id;
  const MutexLock lock(slot->mutex);
  if (slot->progress.run_id != run_id || !slot->progress.durable) return std::nullopt;
  return slot->progress.durable->step;
}

std::optional<std::string> Checkpointer::WarningFor(const std::string& name) const {
  const MutexLock lock(mutex_);
  const auto found = unrestored_.find(state_.PathOf(name));
  if (found == unrestored_.end()) return std::nullopt;
  return absl::StrCat("an earlier average of this name was not restored, and stays on the disk: ",
                      found->second.message());
}

bool Checkpointer::IsDurable(Slot& slot, const RunMark& now) {
  const MutexLock lock(slot.mutex);
  const std::optional<RunMark>& durable = slot.Of(now).durable;
  return durable && IsSame(now, *durable);
}

bool Checkpointer::IsDue(Slot& slot, const RunMark& now) const {
  const MutexLock lock(slot.mutex);
  const Slot::Progress& progress = slot.Of(now);
  const std::optional<RunMark>& durable = progress.durable;
  if (progress.retry_seconds > 0) return progress.since_failed.Seconds() >= progress.retry_seconds;
  const double waited = progress.since_saved.Seconds();
  if (options_.seconds > 0 && waited >= options_.seconds) return true;
  if (const int64_t steps = options_.steps;
      steps > 0 && now.step / steps > (durable ? durable->step / steps : 0)) {
    return true;
  }
  if (durable) return !IsSameTrainerAndState(now, *durable);
  return now.state != RunState::kRunning || waited >= kNewRunSeconds;
}

// A model also goes without Delete: a transient one takes its name, or a trainer makes it one.
absl::Status Checkpointer::ForgetTheGone() {
  const auto is_gone = [&](const std::string& name) {
    const absl::StatusOr<std::shared_ptr<Model>> model = registry_.Find(name);
    return !model.ok() || (*model)->run().Mark().transient;
  };
  std::vector<std::string> names;
  {
    const MutexLock lock(mutex_);
    for (const auto& entry : slots_) names.push_back(entry.first);
  }
  absl::Status status;
  for (const std::string& name : names) {
    const std::shared_ptr<Slot> slot = is_gone(name) ? FindSlot(name) : nullptr;
    if (!slot) continue;
    const MutexLock disk(slot->disk);
    if (!is_gone(name)) continue;
    const absl::Status marked = slot->folder.MarkDeleted().status();
    status.Update(AboutModel(marked, name));
    if (!marked.ok()) continue;
    archiver_.Forget(name);
    slot->last = {};
    slot->last_mark = {};
    {
      const MutexLock lock(slot->mutex);
      slot->progress = {};
    }
    const MutexLock lock(mutex_);
    if (slot.use_count() == 2) slots_.erase(name);  // Nobody else is about to use it.
  }
  return status;
}

bool Checkpointer::IsLost(const std::string& path, const absl::Status& claim) const {
  return !path.empty() && (absl::IsAlreadyExists(claim) || IsRemoved(state_.files(), path));
}

void Checkpointer::NoteIfLost(Slot& slot) {
  if (!IsLost(slot.last.path, state_.Claim())) return;
  const Checkpoint lost = std::exchange(slot.last, {});
  slot.last_mark = {};
  slot.folder.ForgetContents();
  Log(LogLevel::kWarning, "checkpoint_lost",
      {{"model", lost.manifest.run.name}, {"path", lost.path}});
  const MutexLock lock(slot.mutex);
  Slot::Progress& progress = slot.progress;
  progress.durable.reset();
  progress.path.clear();
  progress.error = lost.path + " was removed";
  // Not at once, since whoever removes the folder may still be at it.
  progress.since_failed = Stopwatch();
  progress.retry_seconds = kFirstRetrySeconds;
}

void Checkpointer::Audit() {
  // If it fails, so does the next checkpoint, which says why.
  const absl::Status claim = state_.Claim();
  for (const auto& [name, model] : registry_.All()) {
    const std::shared_ptr<Slot> slot = FindSlot(name);
    if (!slot) continue;
    std::string path;
    {
      const MutexLock lock(slot->mutex);
      path = slot->progress.path;
    }
    if (!IsLost(path, claim)) continue;  // Without `disk`, which a long checkpoint may hold.
    const MutexLock disk(slot->disk);
    NoteIfLost(*slot);
  }
  archiver_.Audit();
  SaveOrder();
}

// A checkpoint has its trainer's number too, but a run may have none yet, or be transient.
void Checkpointer::SaveOrder() {
  const int64_t since = registry_.order().last();
  const absl::Status saved = state_.WriteOrder(since);
  if (std::exchange(tried_order_, since) == since || saved.ok()) return;
  Log(LogLevel::kWarning, "order_not_kept", {{"error", saved.message()}});
}

void Checkpointer::Run() {
  Stopwatch since_audit;
  while (true) {
    const uint64_t seen = registry_.changes();
    if (interrupted_) return;
    if (registry_.order().last() != tried_order_) SaveOrder();
    if (std::chrono::duration<double>(since_audit.Seconds()) >= kAuditInterval) {
      Audit();
      since_audit = Stopwatch();
    }
    std::vector<std::string> due;
    bool any = false;
    bool settled = true;
    for (const auto& [name, model] : registry_.All()) {
      const RunMark now = model->run().Mark();
      any |= !now.transient;
      if (now.transient || IsDurable(*SlotOf(name), now)) continue;
      settled = false;
      if (IsDue(*SlotOf(name), now)) due.push_back(name);
    }
    // A failure is in the log and the stats, and a later round tries again.
    for (const std::string& name : due) {
      if (!interrupted_) Save(name).IgnoreError();
    }
    settled &= ForgetTheGone().ok();
    std::this_thread::sleep_for(kPause);
    const std::chrono::milliseconds at_rest = any ? kAuditInterval : kUntilChange;
    registry_.WaitForChange(seen, settled ? at_rest : kLongestSleep);
  }
}

void Checkpointer::Interrupt() {
  interrupted_ = true;
  registry_.FreezeRuns();
  if (thread_.joinable()) thread_.join();
}

absl::Status Checkpointer::SaveAtStop() {
  at_rest_ = true;
  if (!enabled()) return absl::OkStatus();
  SaveOrder();
  // Or each version that is pinned would get a buffer in its place.
  for (const auto& entry : registry_.All()) entry.second->shadow().KeepSpares(false);
  return SaveAll().status();
}

}  // namespace ema
