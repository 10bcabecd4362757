// Keeps the state folder in step with the registry: decides when each model is checkpointed, and
// when it is shelved.

#ifndef EMA_SERVER_STORAGE_CHECKPOINT_CHECKPOINTER_H_
#define EMA_SERVER_STORAGE_CHECKPOINT_CHECKPOINTER_H_

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "server/storage/checkpoint/shelf.h"

namespace ema {

// Thread-safe. No lock that a push takes is held while the disk is used.
class Checkpointer {
 public:
  // `registry` and `files` outlive it.
  Checkpointer(Registry& registry, FileSystem& files, const CheckpointOptions& options);
  ~Checkpointer() { Interrupt(); }

  // Whether it writes checkpoints.
  bool enabled() const { return shared_.writes(); }
  bool read_only() const { return shared_.options.read_only; }
  // Null without a folder.
  Archiver* archiver() { return shared_.options.folder.empty() ? nullptr : &shared_.archiver; }
  Shelf& shelf() { return shelf_; }

  // Locks the folder, lists its models, and starts to checkpoint in the background. It fails
  // only if another daemon has the folder: other trouble is logged. Call it once, before the rest.
  absl::Status Start(int threads);

  // Call it after each push, before the answer, with the step that was answered before it. It pins
  // the version if a checkpoint must have just this step.
  void AfterPush(const std::string& name, const std::shared_ptr<Model>& model, int64_t before);

  // Returns once the model's archive and newest version are durable, or else `pinned`, and the
  // steps that were due before it. That is ABORTED if it would take the place of a later one.
  absl::StatusOr<Durable> Save(const std::string& name, const SavedRun* pinned = nullptr);
  // For each of `models` that is not transient. One that fails does not keep the others from it.
  absl::StatusOr<std::vector<Durable>> SaveAll(Models models);

  // Deletes a model from the registry, so that no restore brings it back. With `checkpoints` it
  // removes those too, even of a model that is gone already.
  absl::Status Delete(const std::string& name, bool checkpoints);

  // The model's stats, with the fields about checkpoints and its archive.
  ModelStats StatsOf(const Model& model) const;
  // The one of those fields that is cheap enough for every push.
  std::optional<int64_t> DurableStep(const std::string& name, const Model& model) const;
  // As in ema.v1.DescribeResponse. With `afresh` it first looks, and so may wait for the disk.
  std::string DiskWarning(bool afresh);
  // An error if the folder that it does not use has files of this model, or with no name of any.
  absl::Status CheckNothingUnused(const std::string& name = "") const;

  // The two halves of a stop. Call the first while clients are still connected: it freezes the
  // runs' states and ends the writes under way. Call the second once no push can come.
  void Interrupt();
  absl::Status SaveAtStop();

 private:
  absl::Status Lock();
  absl::Status ForgetTheGone();
  // Looks for what others have done to the folder.
  void Audit();
  void AuditCheckpoints();
  void SaveOrder();
  // Writes at most one checkpoint of each model, and returns how long the next round can wait.
  std::chrono::milliseconds SaveRound();
  // Has the running shards of one job pin a step, if any in `due` is waiting for that. It takes
  // those out of `due`, but for the ones that are too late.
  void Align(const Models& shards, std::set<std::string>& due);
  void SaveWhenDue();

  Registry& registry_;
  ModelCheckpoints::Shared shared_;
  Shelf shelf_{shared_};
  // The next three are for the thread, and for whoever has joined it.
  int64_t tried_order_ = 0;
  uint64_t departures_ = 0;  // As of the last ForgetTheGone that succeeded.
  size_t audits_ = 0;
  std::thread thread_;
};

}  // namespace ema

#endif  // EMA_SERVER_STORAGE_CHECKPOINT_CHECKPOINTER_H_
