#include "server/storage/checkpoint/checkpointer.h"

#include <chrono>
#include <utility>

#include "common/base/status.h"
#include "common/base/stopwatch.h"
#include "common/os/process_limits.h"
#include "server/log/log.h"

namespace ema {
namespace {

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

absl::Status TurnedOff() {
  return InvalidError("this daemon writes no checkpoints; start it without --no-checkpoints");
}

}  // namespace

Checkpointer::Checkpointer(Registry& registry, FileSystem& files, const CheckpointOptions& options)
    : registry_(registry),
      shared_{
          registry, options, {files, options.folder, options.read_only, options.prepare_folder}} {}

std::shared_ptr<ModelCheckpoints> Checkpointer::Of(const std::string& name) {
  return models_.Get(name, [&] {
    ModelFolder folder(shared_.state, shared_.state.PathOf(name), shared_.options.retention);
    return std::make_shared<ModelCheckpoints>(shared_, name, std::move(folder));
  });
}

absl::Status Checkpointer::Lock() {
  absl::Status claimed = shared_.state.Claim();
  for (const Stopwatch waited; absl::IsAlreadyExists(claimed); claimed = shared_.state.Claim()) {
    if (waited.Seconds() > kLockSeconds) return absl::FailedPreconditionError(claimed.message());
    std::this_thread::sleep_for(kPause);
  }
  if (!claimed.ok()) {
    Log(LogLevel::kError, "state_folder_unwritable", {{"error", claimed.message()}});
  } else if (shared_.state.IsUnguarded()) {
    Log(LogLevel::kWarning, "state_folder_unlocked",
        {{"folder", shared_.state.path()}, {"reason", "its file system has no locks"}});
  }
  return absl::OkStatus();
}

absl::Status Checkpointer::Start(int threads) {
  if (shared_.options.folder.empty()) return absl::OkStatus();
  if (enabled()) EMA_RETURN_IF_ERROR(Lock());
  if (const absl::StatusOr<int64_t> since = shared_.state.ReadOrder(); since.ok()) {
    registry_.order().Observe(tried_order_ = *since);
  } else {
    Log(LogLevel::kWarning, "order_not_kept", {{"error", since.status().message()}});
  }
  const absl::StatusOr<std::vector<std::string>> paths = shared_.state.ListModels();
  if (!paths.ok()) {
    Log(LogLevel::kError, "restore_failed", {{"error", paths.status().message()}});
  } else if (!paths->empty()) {
    ThreadPool readers(threads);
    for (const std::string& path : *paths) Restore(path, readers);
  }
  if (enabled()) thread_ = std::thread([this] { SaveWhenDue(); });
  return absl::OkStatus();
}

void Checkpointer::Restore(const std::string& path, ThreadPool& threads) {
  const auto restored =
      CatchBadAlloc([&] { return ModelCheckpoints::Restore(shared_, path, threads); });
  if (restored.ok()) {
    if (*restored) models_.Get((*restored)->name(), [&] { return *restored; });
    return;
  }
  Log(LogLevel::kError, "restore_failed", {{"error", restored.status().message()}});
  const MutexLock lock(mutex_);
  unrestored_[path] = restored.status();
}

absl::StatusOr<Durable> Checkpointer::Save(const std::string& name, const SavedRun* pinned) {
  if (!enabled()) return TurnedOff();
  EMA_RETURN_IF_ERROR(FindToSave(registry_, name).status());  // So that a stray name is not kept.
  return Of(name)->Save(pinned);
}

absl::StatusOr<std::vector<Durable>> Checkpointer::SaveAll() {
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
  absl::Status deleted = Of(name)->Delete(checkpoints);
  const MutexLock lock(mutex_);
  if (!absl::IsInternal(deleted)) unrestored_.erase(shared_.state.PathOf(name));
  return deleted;
}

ModelStats Checkpointer::StatsOf(const Model& model) const {
  ModelStats stats = model.Stats();
  if (const auto archive = shared_.archiver.archives().Find(stats.name)) {
    archive->Describe(model.run().lineage(), stats);
  }
  if (const auto checkpoints = models_.Find(stats.name)) checkpoints->Describe(stats);
  return stats;
}

std::optional<int64_t> Checkpointer::DurableStep(const std::string& name,
                                                 const Model& model) const {
  const std::shared_ptr<ModelCheckpoints> checkpoints = models_.Find(name);
  return checkpoints ? checkpoints->DurableStep(model.run().Mark().identity.run_id) : std::nullopt;
}

std::optional<std::string> Checkpointer::WarningFor(const std::string& name) const {
  const MutexLock lock(mutex_);
  const auto found = unrestored_.find(shared_.state.PathOf(name));
  if (found == unrestored_.end()) return std::nullopt;
  return absl::StrCat("an earlier average of this name was not restored, and stays on the disk: ",
                      found->second.message());
}

absl::Status Checkpointer::ForgetTheGone() {
  absl::Status status;
  for (const auto& entry : models_.All()) {
    status.Update(entry.second->MarkIfGone([&] {
      shared_.archiver.archives().Forget(entry.first, /*own=*/0);
      models_.Forget(entry.first, /*own=*/1);
    }));
  }
  return status;
}

void Checkpointer::Audit() {
  // If it fails, so does the next checkpoint, which says why.
  const absl::Status claim = shared_.state.Claim();
  for (const auto& entry : models_.All()) entry.second->Audit(claim);
  for (const auto& entry : shared_.archiver.archives().All()) entry.second->Audit();
  SaveOrder();
}

// A checkpoint has its trainer's number too, but a run may have none yet, or be transient.
void Checkpointer::SaveOrder() {
  const int64_t since = registry_.order().last();
  const absl::Status saved = shared_.state.WriteOrder(since);
  if (std::exchange(tried_order_, since) == since || saved.ok()) return;
  Log(LogLevel::kWarning, "order_not_kept", {{"error", saved.message()}});
}

void Checkpointer::SaveWhenDue() {
  Stopwatch since_audit;
  while (true) {
    const uint64_t seen = registry_.changes();
    if (shared_.interrupted) return;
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
      if (now.transient) continue;
      any = true;
      const ModelCheckpoints::Need need = Of(name)->NeedOf(now);
      settled &= need == ModelCheckpoints::Need::kNone;
      if (need == ModelCheckpoints::Need::kNow) due.push_back(name);
    }
    // A failure is in the log and the stats, and a later round tries again.
    for (const std::string& name : due) {
      if (!shared_.interrupted) Save(name).IgnoreError();
    }
    settled &= ForgetTheGone().ok();
    std::this_thread::sleep_for(kPause);
    const std::chrono::milliseconds at_rest = any ? kAuditInterval : kUntilChange;
    registry_.WaitForChange(seen, settled ? at_rest : kLongestSleep);
  }
}

void Checkpointer::Interrupt() {
  shared_.interrupted = true;
  registry_.FreezeRuns();
  if (thread_.joinable()) thread_.join();
}

absl::Status Checkpointer::SaveAtStop() {
  shared_.at_rest = true;
  if (!enabled()) return absl::OkStatus();
  SaveOrder();
  // Or each version that is pinned would get a buffer in its place.
  for (const auto& entry : registry_.All()) entry.second->shadow().KeepSpares(false);
  return SaveAll().status();
}

}  // namespace ema
