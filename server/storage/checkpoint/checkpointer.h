// Keeps the state folder in step with the registry: restores its models, and decides when each is
// checkpointed.

#ifndef EMA_SERVER_STORAGE_CHECKPOINT_CHECKPOINTER_H_
#define EMA_SERVER_STORAGE_CHECKPOINT_CHECKPOINTER_H_

#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "server/storage/checkpoint/model_checkpoints.h"

namespace ema {

// Thread-safe. No lock that a push takes is held while the disk is used.
class Checkpointer {
 public:
  // `registry` and `files` outlive it.
  Checkpointer(Registry& registry, FileSystem& files, const CheckpointOptions& options);
  ~Checkpointer() { Interrupt(); }

  // Whether it writes checkpoints.
  bool enabled() const { return !shared_.options.folder.empty() && !shared_.options.read_only; }
  bool read_only() const { return shared_.options.read_only; }
  // Null without a folder.
  Archiver* archiver() { return shared_.options.folder.empty() ? nullptr : &shared_.archiver; }

  // Locks the folder, restores its models, and starts to checkpoint in the background. It fails
  // only if another daemon has the folder: other trouble is logged. Call it once, before the rest.
  absl::Status Start(int threads);

  // Call it after each push, before the answer, with the step that was answered before it. It pins
  // the version if a checkpoint must have just this step.
  void AfterPush(const std::string& name, const std::shared_ptr<Model>& model, int64_t before);

  // Returns once the model's archive and newest version are durable, or else `pinned`, and the
  // steps that were due before it. That is ABORTED if it would take the place of a later one.
  absl::StatusOr<Durable> Save(const std::string& name, const SavedRun* pinned = nullptr);
  // For every model that is not transient. One that fails does not keep the others from it.
  absl::StatusOr<std::vector<Durable>> SaveAll();

  // The steps of a shard's run that are in checkpoints. A model that is not sharded gives none.
  std::set<int64_t> StepsOf(const std::string& name, const std::string& run_id) const {
    return shared_.shard_steps.Of(name, run_id);
  }
  // Whether the model has taken no step since the daemon restored it.
  bool IsAsRestored(const std::string& name, const RunMark& now) const;
  // Reads one of those steps for a reader, within the budget, and shares it among the model's pins.
  // OUT_OF_RANGE if the run has no checkpoint of it.
  absl::StatusOr<std::shared_ptr<const SavedRun>> Load(const std::string& name, Model& model,
                                                       int64_t step);
  // Puts one of those steps in the model's place, for its trainer to resume.
  absl::Status GoBack(const std::string& name, uint64_t tracker_id, int64_t step);

  // Deletes a model from the registry, so that no restore brings it back. With `checkpoints` it
  // removes those too, even of a model that is gone already.
  absl::Status Delete(const std::string& name, bool checkpoints);

  // The model's stats, with the fields about checkpoints and its archive.
  ModelStats StatsOf(const Model& model) const;
  // The one of those fields that is cheap enough for every push.
  std::optional<int64_t> DurableStep(const std::string& name, const Model& model) const;
  // If the name has checkpoints that could not be restored, a warning for its next trainer.
  std::optional<std::string> WarningFor(const std::string& name) const;

  // The two halves of a stop. Call the first while clients are still connected: it freezes the
  // runs' states and ends the writes under way. Call the second once no push can come.
  void Interrupt();
  absl::Status SaveAtStop();

 private:
  std::shared_ptr<ModelCheckpoints> Of(const std::string& name);
  absl::Status Lock();
  void Restore(const std::string& path, ThreadPool& threads);
  absl::Status ForgetTheGone();
  // Looks for what others have done to the folder.
  void Audit();
  void SaveOrder();
  // Writes at most one checkpoint of each model, and returns how long the next round can wait.
  std::chrono::milliseconds SaveRound();
  // Has the running shards of one job pin a step, if any in `due` is waiting for that. It takes
  // those out of `due`, but for the ones that are too late.
  void Align(const Models& shards, std::set<std::string>& due);
  void SaveWhenDue();

  Registry& registry_;
  ModelCheckpoints::Shared shared_;
  ByName<ModelCheckpoints> models_;
  int64_t tried_order_ = 0;  // For the thread, and for whoever has joined it.
  mutable Mutex mutex_;
  std::map<std::string, absl::Status> unrestored_ ABSL_GUARDED_BY(mutex_);  // By path.
  std::thread thread_;
};

}  // namespace ema

#endif  // EMA_SERVER_STORAGE_CHECKPOINT_CHECKPOINTER_H_
