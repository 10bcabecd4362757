// Keeps the checkpoints of one name in step with the model that has it.

#ifndef EMA_SERVER_STORAGE_CHECKPOINT_MODEL_CHECKPOINTS_H_
#define EMA_SERVER_STORAGE_CHECKPOINT_MODEL_CHECKPOINTS_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "server/storage/archive/archiver.h"
#include "server/storage/checkpoint/backlog.h"
#include "server/storage/checkpoint/inventory.h"
#include "server/storage/checkpoint/model_folder.h"
#include "server/storage/checkpoint/shard_steps.h"
#include "server/storage/files/disk_watch.h"

namespace ema {

struct CheckpointOptions {
  std::string folder;         // Absolute. Empty means that nothing is restored or written.
  std::string unused_folder;  // With no `folder`, the one that an earlier daemon may have had.
  double seconds = 300;       // 0 means never by time.
  int64_t steps = 0;          // 0 means never by steps.
  Retention retention;
  DiskLimits disk;
  bool read_only = false;  // Restores the folder, even one that is in use, and changes nothing.
  // Called before a folder that has been removed is made again. It may make it itself.
  std::function<absl::Status()> prepare_folder;
};

struct Durable {
  std::string name;
  int64_t step = 0;
  int64_t bytes = 0;
};

// The model, unless it is transient.
absl::StatusOr<std::shared_ptr<Model>> FindToSave(const Registry& registry,
                                                  const std::string& name);

// Thread-safe. The const methods and NeedOf never wait for the disk. Parts of it are defined in
// model_shelving.cc and model_history.cc.
class ModelCheckpoints {
 public:
  // What all names share. It outlives them.
  struct Shared {
    bool writes() const { return !options.folder.empty() && !options.read_only; }
    // Made on first use.
    std::shared_ptr<ModelCheckpoints> Of(const std::string& name);

    Registry& registry;
    const CheckpointOptions options;
    StateFolder state;
    Archiver archiver{registry, state};
    Backlog backlog{registry, options.steps};
    ShardSteps shard_steps{registry, options.steps, options.retention};
    DiskWatch disk_watch{state, options.disk};
    ByName<ModelCheckpoints> names;
    const Stopwatch uptime;
    int threads = 1;  // That read a large checkpoint. Set before any call.
    Mutex rotating;   // So that no shard removes a step while another comes to rely on it.
    std::atomic<bool> interrupted = false;  // Ends the writes under way,
    std::atomic<bool> at_rest = false;      // but for those of a stop, when no push can come.
  };

  enum class Need : uint8_t {
    kNone,
    kLater,
    kSoon,  // It is time, and the shards of a job may first agree on a step.
    kNow,   // The run has ended, or has another trainer.
  };

  ModelCheckpoints(Shared& shared, std::string name, ModelFolder folder);

  // Registers the newest checkpoint of the model's folder at `path` as shelved, if it has one. It
  // reads the manifest alone.
  static absl::Status Discover(Shared& shared, const std::string& path);

  const std::string& name() const { return name_; }

  // When the run needs its next checkpoint, apart from those in the backlog.
  Need NeedOf(const RunMark& now);
  // If the newest checkpoint is of an earlier run, records in it that this has been replaced.
  void MarkIfReplaced();
  // Writes the model's earliest pin in the backlog, if it has one.
  void SaveFromBacklog();
  // The next two are as Checkpointer's, and the rest as Shelf's.
  absl::StatusOr<Durable> Save(const SavedRun* pinned);
  absl::Status Delete(bool checkpoints);
  bool Shelve();
  absl::StatusOr<std::shared_ptr<Model>> Open();
  absl::StatusOr<std::shared_ptr<Model>> Wake(ModelFolder::Reading reading);
  absl::StatusOr<std::shared_ptr<const SavedRun>> Load(Model& model, int64_t step);
  absl::StatusOr<std::shared_ptr<Model>> GoBack(uint64_t tracker_id, int64_t step);
  bool IsAsRestored(const RunMark& now) const;
  std::string LossBefore(const RunMark& now) const;
  absl::Status Prune(const std::string& run_id);

  // A model also goes without Delete: a transient one takes its name, or a trainer makes it one.
  // Then this keeps a restore from bringing it back, and calls `forget` before any other use.
  absl::Status MarkIfGone(absl::FunctionRef<void()> forget);
  // Notices if the run's checkpoint will not be restored, given the state folder's claim.
  void Audit(const absl::Status& claim);

  std::optional<int64_t> DurableStep(const std::string& run_id) const;
  // Fills in the fields about checkpoints.
  void Describe(ModelStats& stats) const;

 private:
  // The newest checkpoint, without its manifest's tensors, and the run as it was then.
  struct Last {
    static std::shared_ptr<const Last> Of(Checkpoint checkpoint, RunMark mark);

    Checkpoint checkpoint;
    RunMark mark;
  };
  struct Written {
    std::shared_ptr<const Last> last;
    const char* event = nullptr;  // To log. Null if there was nothing to write.
  };
  // About the run that has the name now.
  struct Progress {
    std::string run_id;
    Stopwatch since_saved;  // Or since the run was first seen.
    Stopwatch since_failed;
    double retry_seconds = 0;
    int64_t checkpoints = 0;
    int64_t failures = 0;
    std::string error;
    double seconds = 0;
  };

  // What to write: `run`, or if that is null the model as it is now.
  struct Source {
    const SavedRun* run = nullptr;
    bool is_exact = false;  // Otherwise `run` only stands for the newest version.
  };

  absl::StatusOr<Written> Write(ModelFolder& folder, Model& model, Source source) const;
  absl::StatusOr<Durable> SaveOne(Model& model, Source source) ABSL_EXCLUSIVE_LOCKS_REQUIRED(disk_);
  // Returns whether the backlog had a pin up to `step`, and is now rid of it.
  bool SaveEarliest(const std::shared_ptr<Model>& model, int64_t step)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(disk_);
  absl::StatusOr<ModelFolder::Loaded> LoadEarlier(const RunMark& now, int64_t step,
                                                  ModelFolder::Reading reading)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(disk_);
  // Reads the checkpoint of `shelved`. If that is damaged or gone, the one before takes its place,
  // in `shelved` too. With none left the model goes: DATA_LOSS after damage, and else NOT_FOUND.
  absl::StatusOr<ModelFolder::Loaded> Read(std::shared_ptr<Model>& shelved,
                                           ModelFolder::Reading reading)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(disk_);
  // For a model in the registry that was made from `loaded`. `loss` says why that is not the last.
  void NoteRestored(const ModelFolder::Loaded& loaded, const Model& model, const std::string& loss)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(disk_);
  std::string LossText(const Checkpoint& checkpoint, std::string cause)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(disk_);
  void MarkReplaced(const std::string& run_id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(disk_);
  // Fails if the run that is served is shelved, and turns out to be damaged.
  absl::Status CheckWhole() ABSL_EXCLUSIVE_LOCKS_REQUIRED(disk_);
  void ShelveArchive(const Model& model) const;
  absl::Status Rotate() ABSL_EXCLUSIVE_LOCKS_REQUIRED(disk_);
  // Tells `shard_steps` what is in the folder.
  void NoteSteps() ABSL_EXCLUSIVE_LOCKS_REQUIRED(disk_);
  bool IsReplacedBy(const std::string& run_id) const;
  bool IsBackingOff() const;
  bool IsLost(const Last& last, const absl::Status& claim) const;
  void NoteIfLost() ABSL_EXCLUSIVE_LOCKS_REQUIRED(disk_);
  void StartAfresh() ABSL_EXCLUSIVE_LOCKS_REQUIRED(disk_);
  Progress& ProgressOf(const RunMark& run) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::shared_ptr<const Last> Newest() const;

  Shared& shared_;
  const std::string name_;
  const bool is_shard_;
  // The model is looked up under it, so checkpoints and deletions reach the disk in the order in
  // which they happened. Taken before `mutex_`.
  Mutex disk_;
  ModelFolder folder_ ABSL_GUARDED_BY(disk_);
  std::weak_ptr<Model> opened_ ABSL_GUARDED_BY(disk_);  // What Open gave last.
  std::string checked_ ABSL_GUARDED_BY(disk_);   // The checkpoint that CheckWhole has read last.
  KnownManifests known_ ABSL_GUARDED_BY(disk_);  // From the last Prune.
  // The name has no model for want of a usable checkpoint, and not because that was deleted.
  bool is_lost_ ABSL_GUARDED_BY(disk_) = false;
  mutable Mutex mutex_;
  std::shared_ptr<const Last> last_ ABSL_GUARDED_BY(mutex_) = std::make_shared<Last>();
  std::string marked_ ABSL_GUARDED_BY(mutex_);  // The checkpoint that MarkReplaced has tried last.
  Progress progress_ ABSL_GUARDED_BY(mutex_);
  RunMark restored_ ABSL_GUARDED_BY(mutex_);  // The run as the daemon found it on the disk.
  std::string loss_ ABSL_GUARDED_BY(mutex_);  // What came after that, and is lost.
};

}  // namespace ema

#endif  // EMA_SERVER_STORAGE_CHECKPOINT_MODEL_CHECKPOINTS_H_
