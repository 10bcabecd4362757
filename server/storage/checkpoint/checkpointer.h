// Keeps the state folder in step with the registry: restores its models, and decides when each is
// checkpointed.

#ifndef EMA_SERVER_STORAGE_CHECKPOINT_CHECKPOINTER_H_
#define EMA_SERVER_STORAGE_CHECKPOINT_CHECKPOINTER_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/mutex.h"
#include "server/core/model/registry.h"
#include "server/storage/archive/archiver.h"
#include "server/storage/checkpoint/model_folder.h"

namespace ema {

struct CheckpointOptions {
  std::string folder;    // Absolute. Empty means that nothing is restored or written.
  double seconds = 300;  // 0 means never by time.
  int64_t steps = 0;     // 0 means never by steps.
  Retention retention;
  bool read_only = false;  // Restores the folder, even one that is in use, and changes nothing.
  // Called before a folder that has been removed is made again. It may make it itself.
  std::function<absl::Status()> prepare_folder;
};

// Thread-safe. No lock that a push takes is held while the disk is used.
class Checkpointer {
 public:
  struct Durable {
    std::string name;
    int64_t step = 0;
    int64_t bytes = 0;
  };

  // `registry` and `files` outlive it.
  Checkpointer(Registry& registry, FileSystem& files, CheckpointOptions options);
  ~Checkpointer();

  // Whether it writes checkpoints.
  bool enabled() const { return !options_.folder.empty() && !options_.read_only; }
  bool read_only() const { return options_.read_only; }
  // Null without a folder.
  Archiver* archiver() { return options_.folder.empty() ? nullptr : &archiver_; }

  // Locks the folder, restores its models, and starts to checkpoint in the background. It fails
  // only if another daemon has the folder: other trouble is logged. Call it once, before the rest.
  absl::Status Start(int threads);

  // Returns once the model's archive and newest version are durable, or else `pinned`. That is
  // ABORTED if it would take the place of a later one.
  absl::StatusOr<Durable> Save(const std::string& name, const SavedRun* pinned = nullptr);
  // For every model that is not transient. One that fails does not keep the others from it.
  absl::StatusOr<std::vector<Durable>> SaveAll();

  // Deletes a model from the registry, so that no restore brings it back. With `checkpoints` it
  // removes those too, even of a model that is gone already.
  absl::Status Delete(const std::string& name, bool checkpoints);

  // The model's stats, with the fields about checkpoints and its archive.
  ModelStats StatsOf(const Model& model) const;
  // The one of those fields that is cheap enough for every push.
  std::optional<int64_t> DurableStep(const std::string& name) const;
  // If the name has checkpoints that could not be restored, a warning for its next trainer.
  std::optional<std::string> WarningFor(const std::string& name) const;

  // The two halves of a stop. Call the first while clients are still connected: it freezes the
  // runs' states and ends the writes under way. Call the second once no push can come.
  void Interrupt();
  absl::Status SaveAtStop();

 private:
  struct Slot;

  std::shared_ptr<Slot> SlotOf(const std::string& name);
  std::shared_ptr<Slot> FindSlot(const std::string& name) const;
  absl::Status Lock();
  void Restore(const std::string& path, ThreadPool& threads);
  absl::StatusOr<std::shared_ptr<Model>> Install(const ModelFolder::Loaded& loaded);
  absl::StatusOr<Checkpoint> WriteGently(ModelFolder& folder, CheckpointManifest manifest,
                                         const Version& version);
  // Returns the event to log, or null if there was nothing to write.
  absl::StatusOr<const char*> Write(Slot& slot, Model& model, const SavedRun* pinned);
  static bool IsDurable(Slot& slot, const RunMark& now);
  bool IsDue(Slot& slot, const RunMark& now) const;
  absl::Status ForgetTheGone();
  // Whether the checkpoint at `path`, if any, will not be restored, given the folder's claim.
  bool IsLost(const std::string& path, const absl::Status& claim) const;
  // Needs the slot's `disk`.
  void NoteIfLost(Slot& slot);
  // Looks for what others have done to the folder.
  void Audit();
  void SaveOrder();
  void Run();

  Registry& registry_;
  const CheckpointOptions options_;
  StateFolder state_;
  Archiver archiver_;
  std::atomic<bool> interrupted_ = false;
  std::atomic<bool> at_rest_ = false;
  // For the thread, and for whoever has joined it.
  int64_t tried_order_ = 0;
  mutable Mutex mutex_;
  std::map<std::string, std::shared_ptr<Slot>> slots_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, absl::Status> unrestored_ ABSL_GUARDED_BY(mutex_);  // By path.
  std::thread thread_;
};

}  // namespace ema

#endif  // EMA_SERVER_STORAGE_CHECKPOINT_CHECKPOINTER_H_
