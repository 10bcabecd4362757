#include "server/storage/checkpoint/shelf.h"

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

#include "common/base/status.h"
#include "common/tensor/shards.h"
#include "server/log/log.h"
#include "server/storage/checkpoint/inventory.h"

namespace ema {
namespace {

using Reading = ModelFolder::Reading;

constexpr std::chrono::milliseconds kInUsePoll(2);
// A push that its trainer has left behind takes this long to end, at most.
constexpr double kRoomSeconds = 2;

absl::Status NoCheckpoints() { return StepError("its run has no checkpoints"); }

}  // namespace

void Shelf::Start() {
  const absl::StatusOr<std::vector<std::string>> paths = shared_.state.ListModels();
  if (!paths.ok()) {
    return Log(LogLevel::kError, "restore_failed", {{"error", paths.status().message()}});
  }
  const MutexLock lock(mutex_);
  unread_ = {paths->begin(), paths->end()};
}

std::vector<std::string> Shelf::UnreadOf(const std::string& name) const {
  const MutexLock lock(mutex_);
  if (name.empty() || unread_.empty()) return {unread_.begin(), unread_.end()};
  std::vector<std::string> paths;
  for (const std::string& start : shared_.state.StartsOfFamily(ShardName::Parse(name).model)) {
    for (auto at = unread_.lower_bound(start); at != unread_.end() && at->starts_with(start);
         ++at) {
      paths.push_back(*at);
    }
  }
  return paths;
}

absl::Status Shelf::Discover(const std::string& name) {
  for (const std::string& path : UnreadOf(name)) {
    const MutexLock one_at_a_time(discovering_);
    if (const MutexLock lock(mutex_); !unread_.contains(path)) continue;
    absl::Status found = ModelCheckpoints::Discover(shared_, path);
    if (absl::IsResourceExhausted(found)) return found;
    if (!found.ok()) NoteUnrestored(path, found);
    const MutexLock lock(mutex_);
    unread_.erase(path);
  }
  return absl::OkStatus();
}

void Shelf::NoteUnrestored(const std::string& path, const absl::Status& why) {
  Log(LogLevel::kError, "restore_failed", {{"error", why.message()}});
  const MutexLock lock(mutex_);
  unrestored_[path] = why;
}

bool Shelf::Shelve(const std::string& name, double seconds) {
  if (!shared_.writes()) return true;
  const std::shared_ptr<ModelCheckpoints> checkpoints = shared_.Of(name);
  if (checkpoints->Shelve()) return true;
  for (const Stopwatch time; time.Seconds() < seconds;) {
    std::this_thread::sleep_for(kInUsePoll);
    if (checkpoints->Shelve()) return true;
  }
  return false;
}

bool Shelf::ShelveEnded() {
  if (!shared_.writes()) return false;
  std::vector<std::string> names;
  for (const auto& [name, model] : shared_.registry.Resident()) {
    if (!model->run().is_training() && !model->run().Mark().transient) names.push_back(name);
  }
  for (const std::string& name : names) {
    if (shared_.Of(name)->Save(nullptr).ok()) Shelve(name, kRoomSeconds);
  }
  return true;  // Also with none, since one may have been shelved a moment ago.
}

absl::StatusOr<std::shared_ptr<Model>> Shelf::Read(
    const std::string& name,
    absl::FunctionRef<absl::StatusOr<std::shared_ptr<Model>>(ModelCheckpoints&)> read) {
  absl::StatusOr<std::shared_ptr<Model>> model = shared_.registry.Find(name);
  if (model.ok() && (*model)->is_shelved()) model = read(*shared_.Of(name));
  if (absl::IsDataLoss(model.status())) {
    NoteUnrestored(shared_.state.PathOf(name), model.status());
  } else if (!absl::IsNotFound(model.status())) {
    return model;
  }
  const MutexLock lock(mutex_);
  const auto why = unrestored_.find(shared_.state.PathOf(name));
  return why == unrestored_.end() ? model : absl::NotFoundError(why->second.message());
}

absl::StatusOr<std::shared_ptr<Model>> Shelf::Open(const std::string& name) {
  return Read(name, [](ModelCheckpoints& one) { return one.Open(); });
}

absl::StatusOr<std::shared_ptr<Model>> Shelf::Wake(const std::string& name, bool within_budget) {
  return Read(name, [&](ModelCheckpoints& one) {
    return one.Wake(within_budget ? Reading::kCopiedWithinBudget : Reading::kCopied);
  });
}

absl::StatusOr<std::shared_ptr<const SavedRun>> Shelf::Load(const std::string& name, Model& model,
                                                            int64_t step) {
  const std::shared_ptr<ModelCheckpoints> checkpoints = shared_.names.Find(name);
  return checkpoints ? checkpoints->Load(model, step) : NoCheckpoints();
}

absl::StatusOr<std::shared_ptr<Model>> Shelf::GoBack(const std::string& name, uint64_t tracker_id,
                                                     int64_t step) {
  const std::shared_ptr<ModelCheckpoints> checkpoints = shared_.names.Find(name);
  return checkpoints ? checkpoints->GoBack(tracker_id, step) : NoCheckpoints();
}

bool Shelf::IsAsRestored(const std::string& name, const RunMark& now) const {
  const std::shared_ptr<ModelCheckpoints> checkpoints = shared_.names.Find(name);
  return checkpoints && checkpoints->IsAsRestored(now);
}

std::string Shelf::LossOf(const std::string& name) const {
  const std::shared_ptr<ModelCheckpoints> checkpoints = shared_.names.Find(name);
  const absl::StatusOr<std::shared_ptr<Model>> model = shared_.registry.Find(name);
  return checkpoints && model.ok() ? checkpoints->LossBefore((*model)->run().Mark()) : "";
}

std::string Shelf::WarningFor(const std::string& name) const {
  const MutexLock lock(mutex_);
  const auto found = unrestored_.find(shared_.state.PathOf(name));
  if (found == unrestored_.end()) return "";
  return absl::StrCat("an earlier average of this name was not restored, and stays on the disk: ",
                      found->second.message());
}

void Shelf::ForgetWarning(const std::string& name) {
  const MutexLock lock(mutex_);
  unrestored_.erase(shared_.state.PathOf(name));
}

absl::StatusOr<std::vector<StoredRun>> Shelf::List(const std::string& name) const {
  const StateFolder& state = shared_.state;
  std::map<std::string, std::weak_ptr<Model>> folders;  // A slow disk must not keep a model.
  if (!state.path().empty()) {
    EMA_ASSIGN_OR_RETURN(const std::vector<std::string> paths, state.ListModels());
    const auto starts = state.StartsOfFamily(ShardName::Parse(name).model);
    for (const std::string& path : paths) {
      const auto begins = [&](const std::string& start) { return path.starts_with(start); };
      if (name.empty() || std::ranges::any_of(starts, begins)) folders[path];
    }
  }
  for (const auto& [one, model] :
       name.empty() ? shared_.registry.All() : shared_.registry.Family(name)) {
    folders[state.PathOf(one)] = model;
  }
  std::vector<StoredRun> runs;
  for (const auto& [path, model] : folders) {
    EMA_ASSIGN_OR_RETURN(
        std::vector<Holding> holdings,
        TakeInventory(state, state.path().empty() ? "" : path, model.lock().get()));
    for (Holding& holding : holdings) {
      const std::string& own = holding.run.name;
      if (name.empty() || own == name || ShardName::Parse(own).model == name) {
        runs.push_back(std::move(holding.run));
      }
    }
  }
  return runs;
}

absl::Status Shelf::Prune(const std::string& name, const std::string& run_id) {
  EMA_RETURN_IF_ERROR(ValidateName("model", name));
  StateFolder& state = shared_.state;
  if (!shared_.writes()) {
    const std::shared_ptr<Model> model = shared_.registry.Find(name).value_or(nullptr);
    EMA_RETURN_IF_ERROR(FindToPrune(state, "", model.get(), run_id).status());
    return shared_.registry.DeleteIfOver(name, run_id) ? absl::OkStatus() : IsLive();
  }
  const std::string nameless = absl::StrCat(state.models_path(), "/", name);
  if (run_id.empty()) {
    EMA_ASSIGN_OR_RETURN(const std::vector<std::string> paths, state.ListModels());
    if (std::ranges::binary_search(paths, nameless)) {
      EMA_ASSIGN_OR_RETURN(const Holding damaged, FindToPrune(state, nameless, nullptr, run_id));
      return RemoveHolding(state, nameless, damaged);
    }
    ForgetWarning(name);
  }
  return shared_.Of(name)->Prune(run_id);
}

}  // namespace ema
