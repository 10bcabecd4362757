// The half of ModelCheckpoints that lets go of a run's values, and reads them back.

#include <utility>

#include "common/base/status.h"
#include "common/os/process_limits.h"
#include "server/log/log.h"
#include "server/storage/checkpoint/model_checkpoints.h"

namespace ema {
namespace {

using Loaded = ModelFolder::Loaded;
using Reading = ModelFolder::Reading;
using Shared = ModelCheckpoints::Shared;

// Less is read sooner than threads are started.
constexpr int64_t kLeastBytesForThreads = int64_t{16} << 20;

Registration RegistrationOf(const Shared& shared, const Loaded& loaded) {
  Registration run = loaded.checkpoint.manifest.run;
  run.restored = loaded.checkpoint.manifest.state;
  run.awaited = shared.uptime;
  return run;
}

Placement OnShelf(const Shared& shared) {
  return Placement::Shelved(shared.registry.devices().host());
}

// Calls `place` with the run, and again for the host if it cannot have its GPU.
auto OnItsDevice(Registration run, auto place) {
  auto placed = place(run);
  if (placed.ok() || run.device == "cpu") return placed;
  Log(LogLevel::kWarning, "restoring_to_host",
      {{"model", run.name}, {"reason", placed.status().message()}});
  run.device = "cpu";
  return place(run);
}

// Of the checkpoints that it passes over, `damage` gets the newest one's.
absl::StatusOr<std::optional<Loaded>> LoadNewest(const Shared& shared, ModelFolder& folder,
                                                 Reading reading, int64_t bytes,
                                                 std::string& damage) {
  ThreadPool threads(reading != Reading::kNone && bytes >= kLeastBytesForThreads ? shared.threads
                                                                                 : 1);
  std::vector<std::string> texts;
  auto loaded = CatchBadAlloc(
      [&] { return folder.Load(shared.registry.devices().host(), threads, texts, reading); });
  for (const std::string& text : texts) {
    Log(LogLevel::kWarning, "checkpoint_damaged", {{"error", text}});
  }
  if (!texts.empty()) damage = texts.front();
  return loaded;
}

absl::Status NoneIsWhole(const std::string& damage) {
  return absl::DataLossError("it has no checkpoint that is whole: " + damage);
}

}  // namespace

absl::Status ModelCheckpoints::Discover(Shared& shared, const std::string& path) {
  ModelFolder folder(shared.state, path, shared.options.retention);
  std::string damage;
  EMA_ASSIGN_OR_RETURN(const std::optional<Loaded> loaded,
                       LoadNewest(shared, folder, Reading::kNone, 0, damage));
  if (!loaded) {
    if (damage.empty()) damage = folder.NewestDamaged();
    return damage.empty() ? absl::OkStatus() : NoneIsWhole(damage);
  }
  const Registration run = RegistrationOf(shared, *loaded);
  auto self = std::make_shared<ModelCheckpoints>(shared, run.name, std::move(folder));
  const MutexLock disk(self->disk_);
  self->is_lost_ = true;
  shared.names.Get(run.name, [&] { return self; });
  shared.registry.order().Observe(run.recovery->since);
  const absl::Status installed =
      shared.registry.Install(run, OnShelf(shared), loaded->version).status();
  EMA_RETURN_IF_ERROR(WithContext(installed, loaded->checkpoint.path));
  self->is_lost_ = false;
  EMA_ASSIGN_OR_RETURN(const std::shared_ptr<Model> model, shared.registry.Find(run.name));
  self->NoteRestored(*loaded, *model, damage);
  return absl::OkStatus();
}

void ModelCheckpoints::NoteRestored(const Loaded& loaded, const Model& model,
                                    const std::string& loss) {
  folder_.Adopt({loaded.checkpoint});
  opened_.reset();
  NoteSteps();
  ShelveArchive(model);
  std::string text = LossText(loaded.checkpoint, loss);
  const RunMark mark = model.run().Mark();
  const MutexLock lock(mutex_);
  last_ = Last::Of(loaded.checkpoint, mark);
  restored_ = mark;
  loss_ = std::move(text);
  ProgressOf(mark);
}

void ModelCheckpoints::ShelveArchive(const Model& model) const {
  if (model.run().Mark().archived || shared_.archiver.archives().Find(name_)) {
    shared_.archiver.Of(name_)->Shelve(model.run().lineage());
  }
}

bool ModelCheckpoints::Shelve() {
  const MutexLock disk(disk_);
  Registry& registry = shared_.registry;
  const std::shared_ptr<Model> model = FindToSave(registry, name_).value_or(nullptr);
  if (!model || model->is_shelved() || model->run().is_training()) return true;
  // It writes the checkpoint again if somebody has removed a part of it.
  if (IsBackingOff() || !SaveOne(*model, {}).ok()) return true;
  // Any other owner than the registry and this call could still resume it, or finish a push.
  const auto is_in_use = [&] { return model.use_count() > 2; };
  if (is_in_use()) return false;
  const std::shared_ptr<const Last> last = Newest();
  Registration run = model->pins().Describe().registration;
  run.device = model->shadow().placement().device().name();
  run.restored = last->mark.state;
  const std::shared_ptr<Model> hollow =
      registry.Build(OnShelf(shared_), run,
                     HollowVersion(registry.devices().host(), *model->shadow().version()->layout,
                                   run.saved->tracks));
  const auto is_at_rest = [&] {
    if (is_in_use()) return false;
    const RunMark now = model->run().Mark();
    if (model->run().is_training() || now.transient || !now.IsSameAs(last->mark)) return false;
    hollow->run().Succeed(model->run());
    return true;
  };
  if (!registry.Exchange(name_, model, hollow, is_at_rest)) return false;
  opened_.reset();
  folder_.ForgetContents();
  ShelveArchive(*hollow);
  Log(LogLevel::kDebug, "shelved", {{"model", name_}, {"step", last->mark.step}});
  const MutexLock lock(mutex_);
  last_ = Last::Of(last->checkpoint, hollow->run().Mark());
  return true;
}

absl::StatusOr<Loaded> ModelCheckpoints::Read(std::shared_ptr<Model>& shelved, Reading reading) {
  const Checkpoint known = Newest()->checkpoint;
  Registry& registry = shared_.registry;
  std::string loss;
  std::optional<Loaded> loaded;
  // What another daemon has written since the folder was removed is not this run.
  if (!absl::IsAlreadyExists(shared_.state.Claim())) {
    EMA_ASSIGN_OR_RETURN(loaded,
                         LoadNewest(shared_, folder_, reading, known.manifest.bytes(), loss));
  }
  if (loaded && loaded->checkpoint.path == known.path &&
      loaded->checkpoint.manifest.state == known.manifest.state) {
    return *std::move(loaded);
  }
  const bool is_damaged = !loss.empty();
  // Under a daemon that only reads, it is the folder's own daemon that has moved on.
  if (!is_damaged && shared_.writes()) {
    loss = known.path + " was removed";
    Log(LogLevel::kWarning, "checkpoint_lost", {{"model", name_}, {"path", known.path}});
  }
  if (!loaded) {
    is_lost_ = registry.Exchange(name_, shelved, nullptr);
    return is_damaged ? NoneIsWhole(loss) : absl::NotFoundError("its checkpoints were removed");
  }
  Registration run = RegistrationOf(shared_, *loaded);
  // The trainer that was running then has ended since, and is not to be waited for.
  if (!loss.empty() && run.restored == RunState::kRunning &&
      shelved->run().Mark().state != RunState::kRunning) {
    run.restored = RunState::kCrashed;
  }
  const std::shared_ptr<Model> earlier = registry.Build(
      OnShelf(shared_), run,
      HollowVersion(registry.devices().host(), *loaded->version.layout, run.saved->tracks));
  if (registry.Exchange(name_, std::exchange(shelved, earlier), earlier)) {
    NoteRestored(*loaded, *earlier, loss);
  }
  return *std::move(loaded);
}

absl::StatusOr<std::shared_ptr<Model>> ModelCheckpoints::Open() {
  const MutexLock disk(disk_);
  EMA_ASSIGN_OR_RETURN(std::shared_ptr<Model> model, shared_.registry.Find(name_));
  if (!model->is_shelved()) return model;
  if (std::shared_ptr<Model> opened = opened_.lock()) return opened;
  EMA_ASSIGN_OR_RETURN(const Loaded loaded, Read(model, Reading::kMapped));
  std::shared_ptr<Model> opened =
      shared_.registry.Build(OnShelf(shared_), RegistrationOf(shared_, loaded), loaded.version);
  opened->run().Succeed(model->run());
  opened_ = opened;
  return opened;
}

absl::StatusOr<std::shared_ptr<Model>> ModelCheckpoints::Wake(Reading reading) {
  const Stopwatch time;
  const MutexLock disk(disk_);
  Registry& registry = shared_.registry;
  EMA_ASSIGN_OR_RETURN(std::shared_ptr<Model> model, registry.Find(name_));
  if (!model->is_shelved()) return model;
  EMA_ASSIGN_OR_RETURN(const Loaded loaded, Read(model, reading));
  const auto build = [&](const Registration& run) -> absl::StatusOr<std::shared_ptr<Model>> {
    EMA_ASSIGN_OR_RETURN(const Placement placement, Placement::On(registry.devices(), run.device));
    EMA_ASSIGN_OR_RETURN(Version version, placement.MoveIn(loaded.version, run.tracks.size()));
    return registry.Build(placement, run, std::move(version));
  };
  EMA_ASSIGN_OR_RETURN(std::shared_ptr<Model> woken,
                       OnItsDevice(RegistrationOf(shared_, loaded), build));
  woken->run().Succeed(model->run());
  if (!registry.Exchange(name_, model, woken)) return registry.Find(name_);
  folder_.Adopt(loaded);
  const RunMark mark = woken->run().Mark();
  Log(LogLevel::kInfo, "restored",
      {{"model", name_},
       {"run_id", mark.identity.run_id},
       {"step", mark.step},
       {"bytes", loaded.checkpoint.manifest.bytes()},
       {"seconds", time.Seconds()},
       {"path", loaded.checkpoint.path}});
  const MutexLock lock(mutex_);
  last_ = Last::Of(loaded.checkpoint, mark);
  return woken;
}

bool ModelCheckpoints::IsAsRestored(const RunMark& now) const {
  const MutexLock lock(mutex_);
  return now.HasStepsOf(restored_);
}

std::string ModelCheckpoints::LossBefore(const RunMark& now) const {
  const MutexLock lock(mutex_);
  return now.HasStepsOf(restored_) ? loss_ : "";
}

absl::StatusOr<Loaded> ModelCheckpoints::LoadEarlier(const RunMark& now, int64_t step,
                                                     Reading reading) {
  EMA_ASSIGN_OR_RETURN(const RunCheckpoints run, folder_.ListRun());
  const auto found = run.paths.find(step);
  if (run.run_id != now.identity.run_id || found == run.paths.end()) {
    NoteSteps();
    return StepError("its run has no checkpoint of step ", step);
  }
  absl::StatusOr<Loaded> loaded =
      folder_.LoadEarlier(found->second, shared_.registry.devices().host(), reading);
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
  EMA_ASSIGN_OR_RETURN(Loaded loaded, LoadEarlier(mark, step, Reading::kMapped));
  mark.step = loaded.version.step();
  mark.last_step = step;
  mark.version.reset();
  auto run = std::make_shared<const SavedRun>(
      SavedRun{mark, std::move(loaded.checkpoint.manifest.run), std::move(loaded.version)});
  model.pins().Share(run);
  return run;
}

absl::StatusOr<std::shared_ptr<Model>> ModelCheckpoints::GoBack(uint64_t tracker_id, int64_t step) {
  const MutexLock disk(disk_);
  Registry& registry = shared_.registry;
  EMA_ASSIGN_OR_RETURN(std::shared_ptr<Model> model, FindToSave(registry, name_));
  const RunMark now = model->run().Mark();
  if (now.identity.tracker_id != tracker_id) {
    return absl::PermissionDeniedError("another trainer has taken it over");
  }
  EMA_ASSIGN_OR_RETURN(Loaded loaded, LoadEarlier(now, step, Reading::kCopied));
  // With the trainer that the checkpoint names, it could not take the place of the present one.
  loaded.checkpoint.manifest.run.recovery = now.identity;
  const auto install = [&](const Registration& run) -> absl::StatusOr<std::shared_ptr<Model>> {
    EMA_ASSIGN_OR_RETURN(const auto admitted, registry.Admit(run));
    EMA_RETURN_IF_ERROR(
        registry.Install(run, std::get<Placement>(admitted), loaded.version).status());
    return registry.Find(name_);
  };
  Registration run = RegistrationOf(shared_, loaded);
  run.awaited = Stopwatch();
  EMA_ASSIGN_OR_RETURN(model, OnItsDevice(std::move(run), install));
  Log(LogLevel::kWarning, "went_back", {{"model", name_}, {"step", step}, {"from", now.last_step}});
  // If that fails, the run counts as having no checkpoint, and so gets a new one.
  auto last = std::make_shared<const Last>();
  if (folder_.Promote(loaded.checkpoint).ok()) {
    folder_.Adopt(loaded);
    last = Last::Of(std::move(loaded.checkpoint), model->run().Mark());
  }
  NoteSteps();
  const MutexLock lock(mutex_);
  last_ = std::move(last);
  return model;
}

}  // namespace ema
