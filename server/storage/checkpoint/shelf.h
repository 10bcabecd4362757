// The runs that are on the disk: finds them, reads them back, and removes them.

#ifndef EMA_SERVER_STORAGE_CHECKPOINT_SHELF_H_
#define EMA_SERVER_STORAGE_CHECKPOINT_SHELF_H_

#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "server/storage/checkpoint/model_checkpoints.h"

namespace ema {

// Thread-safe. It works without a state folder too, where nothing is ever shelved.
class Shelf {
 public:
  // `shared` outlives it.
  explicit Shelf(ModelCheckpoints::Shared& shared) : shared_(shared) {}

  // Lists the models' folders, and reads none. Call it once, before the rest.
  void Start();

  // Puts into the registry what the folder had at the start of this name and its shards, or with no
  // name of all. Call it before the name is looked up. It fails only for lack of a resource.
  absl::Status Discover(const std::string& name);

  // Checkpoints the model if its run is over, and lets go of its values. Returns false if somebody
  // was using it all through `seconds`. A disk that fails leaves it as it is.
  bool Shelve(const std::string& name, double seconds);
  // The same for all, to make room. Returns false if this daemon never shelves.
  bool ShelveEnded();

  // For a reader. One that is shelved comes as a model of its own, which has the checkpoint's files
  // mapped and checked for as long as it lives.
  absl::StatusOr<std::shared_ptr<Model>> Open(const std::string& name);
  // For a trainer. One that is shelved is read into memory, and stays there while the result lives.
  absl::StatusOr<std::shared_ptr<Model>> Wake(const std::string& name, bool within_budget);

  // The steps of a shard's run that are in checkpoints. A model that is not sharded gives none.
  std::set<int64_t> StepsOf(const std::string& name, const std::string& run_id) const {
    return shared_.shard_steps.Of(name, run_id);
  }
  // Maps one of those steps for a reader, and shares it among the model's pins. OUT_OF_RANGE if the
  // run has no checkpoint of it.
  absl::StatusOr<std::shared_ptr<const SavedRun>> Load(const std::string& name, Model& model,
                                                       int64_t step);
  // Puts one of those steps in the model's place, for its trainer to resume. The result is as
  // Wake's.
  absl::StatusOr<std::shared_ptr<Model>> GoBack(const std::string& name, uint64_t tracker_id,
                                                int64_t step);

  // Whether the model has taken no step since the daemon found it on the disk.
  bool IsAsRestored(const std::string& name, const RunMark& now) const;
  // If it has taken none since a later checkpoint was lost, a warning. Otherwise empty.
  std::string LossOf(const std::string& name) const;
  // If the name has checkpoints that could not be restored, a warning for its next trainer.
  std::string WarningFor(const std::string& name) const;
  void ForgetWarning(const std::string& name);

  // As the RPCs ListStored and Prune.
  absl::StatusOr<std::vector<StoredRun>> List(const std::string& name) const;
  absl::Status Prune(const std::string& name, const std::string& run_id);

 private:
  std::vector<std::string> UnreadOf(const std::string& name) const;
  void NoteUnrestored(const std::string& path, const absl::Status& why);
  // Calls `read` if the model is shelved. NOT_FOUND says why, if none could be restored.
  absl::StatusOr<std::shared_ptr<Model>> Read(
      const std::string& name,
      absl::FunctionRef<absl::StatusOr<std::shared_ptr<Model>>(ModelCheckpoints&)> read);

  ModelCheckpoints::Shared& shared_;
  Mutex discovering_;  // One folder at a time. Taken before any other lock.
  mutable Mutex mutex_;
  // Both by path.
  std::set<std::string> unread_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, absl::Status> unrestored_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ema

#endif  // EMA_SERVER_STORAGE_CHECKPOINT_SHELF_H_
