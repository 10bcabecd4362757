// The part of ModelCheckpoints that is about a name's earlier runs.

#include <utility>

#include "common/base/status.h"
#include "server/storage/checkpoint/inventory.h"
#include "server/storage/checkpoint/model_checkpoints.h"

namespace ema {

bool ModelCheckpoints::IsReplacedBy(const std::string& run_id) const {
  const MutexLock lock(mutex_);
  const std::string& path = last_->checkpoint.path;
  return !path.empty() && path != marked_ && last_->mark.identity.run_id != run_id;
}

void ModelCheckpoints::MarkReplaced(const std::string& run_id) {
  if (!IsReplacedBy(run_id)) return;
  const std::string path = Newest()->checkpoint.path;
  // A disk that refuses it also fails the run's own checkpoint, which says why.
  folder_.Mark(path, ModelFolder::Sequel::kAnotherRun).IgnoreError();
  const MutexLock lock(mutex_);
  marked_ = path;
}

void ModelCheckpoints::MarkIfReplaced() {
  const auto run_id = [&] {
    const absl::StatusOr<std::shared_ptr<Model>> model = shared_.registry.Find(name_);
    return (model.ok() ? (*model)->run().Mark() : Newest()->mark).identity.run_id;
  };
  if (!IsReplacedBy(run_id())) return;
  const MutexLock disk(disk_);
  MarkReplaced(run_id());
}

std::string ModelCheckpoints::LossText(const Checkpoint& checkpoint, std::string cause) {
  using Sequel = ModelFolder::Sequel;
  if (!cause.empty()) {
    folder_.Mark(checkpoint.path, Sequel::kLostCheckpoint).IgnoreError();
  } else if (folder_.IsMarked(checkpoint.path, Sequel::kLostCheckpoint)) {
    cause = "a later checkpoint was damaged or removed";
  }
  const CheckpointManifest& manifest = checkpoint.manifest;
  if (folder_.IsMarked(checkpoint.path, Sequel::kAnotherRun)) {
    return absl::StrCat("this is the average of an EARLIER run of that name (",
                        manifest.run.recovery->run_id, ", step ", manifest.step(),
                        "), not of the run that replaced it: ",
                        cause.empty() ? "that one has left no checkpoint" : cause);
  }
  if (cause.empty()) return "";
  return absl::StrCat("the daemon has gone back to step ", manifest.step(), " of run ",
                      manifest.run.recovery->run_id, ", because ", cause);
}

absl::Status ModelCheckpoints::CheckWhole() {
  std::shared_ptr<Model> model = shared_.registry.Find(name_).value_or(nullptr);
  const std::string path = Newest()->checkpoint.path;
  if (!model || !model->is_shelved() || path == checked_) return absl::OkStatus();
  EMA_RETURN_IF_ERROR(Read(model, ModelFolder::Reading::kMapped).status());
  if (Newest()->checkpoint.path != path) {
    return absl::DataLossError(
        absl::StrCat("nothing more of it is removed, since its newest checkpoint ", path,
                     " is damaged or gone; look at the list again"));
  }
  checked_ = path;
  return absl::OkStatus();
}

absl::Status ModelCheckpoints::Prune(const std::string& run_id) {
  const MutexLock disk(disk_);
  shared_.archiver.Flush(name_);
  // An earlier run goes only while the one that stays is whole.
  if (Newest()->mark.identity.run_id != run_id) EMA_RETURN_IF_ERROR(CheckWhole());
  // What could not be restored does not come to count as deleted.
  is_lost_ |= !shared_.registry.Find(name_).ok() && Newest()->checkpoint.path.empty();
  const std::string path = shared_.state.PathOf(name_);
  const auto remove = [&, folder = &folder_, known = &known_]() -> absl::Status {
    EMA_ASSIGN_OR_RETURN(
        const Holding holding,
        FindToPrune(shared_.state, path, shared_.registry.Find(name_).value_or(nullptr).get(),
                    run_id, known));
    if (holding.run.standing == Standing::kCurrent) {
      if (!shared_.registry.DeleteIfOver(name_, run_id)) return IsLive();
      // First, so that no restore takes an earlier run in its place.
      EMA_RETURN_IF_ERROR(folder->MarkDeleted().status());
    }
    folder->ForgetContents();
    return RemoveHolding(shared_.state, path, holding);
  };
  absl::Status removed = shared_.archiver.Of(name_)->Prune(remove);
  if (!shared_.registry.Find(name_).ok()) StartAfresh();
  return removed;
}

}  // namespace ema
