#include "server/storage/checkpoint/checkpointer.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "common/base/status.h"
#include "common/base/stopwatch.h"
#include "common/os/process_limits.h"
#include "common/tensor/shards.h"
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
// While shards are agreeing on a step. A pause in their pushes is no change, and wakes nobody.
constexpr std::chrono::milliseconds kAlignInterval(100);
// While there is a model, the folder is looked at this often. No notice of a removal would come
// from a network's file system.
constexpr std::chrono::seconds kAuditInterval(1);
// A shard that is not at its job's step after the checkpoints' interval, within these bounds, is
// written as it is. It still takes that step when it gets there.
constexpr double kLeastLateSeconds = 1;
constexpr double kMostLateSeconds = 10;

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

void Checkpointer::AfterPush(const std::string& name, const std::shared_ptr<Model>& model,
                             int64_t before) {
  if (enabled()) shared_.backlog.AfterPush(name, model, before);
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

bool Checkpointer::IsAsRestored(const std::string& name, const RunMark& now) const {
  const std::shared_ptr<ModelCheckpoints> checkpoints = models_.Find(name);
  return checkpoints && checkpoints->IsAsRestored(now);
}

absl::StatusOr<std::shared_ptr<const SavedRun>> Checkpointer::Load(const std::string& name,
                                                                   Model& model, int64_t step) {
  const std::shared_ptr<ModelCheckpoints> checkpoints = models_.Find(name);
  if (!checkpoints) return StepError("its run has no checkpoints");
  return checkpoints->Load(model, step);
}

absl::Status Checkpointer::GoBack(const std::string& name, uint64_t tracker_id, int64_t step) {
  const std::shared_ptr<ModelCheckpoints> checkpoints = models_.Find(name);
  if (!checkpoints) return StepError("its run has no checkpoints");
  return checkpoints->GoBack(tracker_id, step);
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

void Checkpointer::Align(const Models& shards, std::set<std::string>& due) {
  Backlog& backlog = shared_.backlog;
  backlog.SettleForPause(shards);
  const double seconds = shared_.options.seconds;
  const double late =
      seconds > 0 ? std::clamp(seconds, kLeastLateSeconds, kMostLateSeconds) : kMostLateSeconds;
  bool needs_target = false;
  for (const auto& [name, shard] : shards) {
    if (!due.contains(name)) continue;
    // In this order, since a target becomes a pin.
    const std::optional<double> aimed = backlog.SecondsAimed(shard);
    const bool has_pins = backlog.HasPins(shard);
    needs_target |= !aimed && !has_pins;
    if (has_pins || aimed.value_or(0) < late) due.erase(name);
  }
  if (needs_target) backlog.Aim(shards);
}

std::chrono::milliseconds Checkpointer::SaveRound() {
  using Need = ModelCheckpoints::Need;
  Backlog& backlog = shared_.backlog;
  std::chrono::milliseconds sleep = kUntilChange;
  const auto wake_within = [&](std::chrono::milliseconds time) { sleep = std::min(sleep, time); };
  std::set<std::string> changed;
  std::set<std::string> timed;
  std::map<std::string, std::weak_ptr<Model>> all;  // A write must not keep a deleted model.
  std::map<std::pair<std::string, std::string>, Models> jobs;  // By name and run.
  for (const auto& [name, model] : registry_.All()) {
    const RunMark now = model->run().Mark();
    if (now.transient) continue;
    all[name] = model;
    const Need need = Of(name)->NeedOf(now);
    wake_within(need == Need::kNone ? kAuditInterval : kLongestSleep);
    if (need == Need::kNow) changed.insert(name);
    if (need == Need::kSoon) timed.insert(name);
    if (need == Need::kSoon) wake_within(kAlignInterval);
    if (const ShardName shard = ShardName::Parse(name);
        shard.count > 1 && model->run().is_training()) {
      jobs[{shard.model, now.identity.run_id}][name] = model;
    }
  }
  for (const auto& [job, shards] : std::exchange(jobs, {})) {
    if (shards.size() > 1) Align(shards, timed);
  }
  // A failure is in the log and the stats, and a later round tries again.
  for (const auto& [name, model] : all) {
    if (shared_.interrupted) break;
    if (!changed.contains(name) && backlog.HasPins(model.lock())) {
      Of(name)->SaveFromBacklog();
      wake_within({});
    } else if (changed.contains(name) || timed.contains(name)) {
      Save(name).IgnoreError();
    }
  }
  backlog.Sweep();
  if (!ForgetTheGone().ok()) wake_within(kLongestSleep);
  return sleep;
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
    const std::chrono::milliseconds sleep = SaveRound();
    if (sleep.count() == 0) continue;
    std::this_thread::sleep_for(kPause);
    registry_.WaitForChange(seen, sleep);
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
