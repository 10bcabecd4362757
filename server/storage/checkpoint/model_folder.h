// The checkpoints of one model's name, through all its runs. Whenever a call fails or the power
// does, a restore finds what was there before the call, or what it was to leave.

#ifndef EMA_SERVER_STORAGE_CHECKPOINT_MODEL_FOLDER_H_
#define EMA_SERVER_STORAGE_CHECKPOINT_MODEL_FOLDER_H_

#include <atomic>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/os/thread_pool.h"
#include "server/core/shadow/version.h"
#include "server/storage/files/manifest.h"
#include "server/storage/files/state_folder.h"
#include "server/storage/files/version_folder.h"

namespace ema {

struct Retention {
  int checkpoints = 3;  // The newest ones, of whatever run.
  int runs = 0;         // Earlier runs whose last checkpoint stays besides. 0 means all.
};

struct Checkpoint {
  std::string path;
  CheckpointManifest manifest;
};

// The checkpoints that lead up to a folder's newest one: those of its run, less any that the run
// has gone back from. Step 0 holds no average, and is left out.
struct RunCheckpoints {
  std::string run_id;
  std::map<int64_t, std::string> paths;  // By the last step that was answered.
};

// For one thread at a time.
class ModelFolder {
 public:
  // What becomes of a checkpoint's values. They are checked against their checksums if they are
  // read.
  enum class Reading : uint8_t {
    kNone,    // The version is hollow.
    kMapped,  // As by MapVersion.
    kCopied,  // For a run that goes on, which may overdraw the budget unless it alone is over it.
    kCopiedWithinBudget,
  };

  // What has come after a checkpoint. It matters if that is ever the newest again.
  enum class Sequel : uint8_t {
    kAnotherRun,
    kLostCheckpoint,
  };

  struct Loaded {
    Checkpoint checkpoint;
    Version version;  // On the host, with no spare buffers.
  };

  // `path` is one that `state` gave, which outlives it.
  ModelFolder(StateFolder& state, std::string path, Retention retention);

  // The newest checkpoint that is whole, unless the model was deleted since. It sets damaged ones
  // aside, and says so in `damage`. Any other error ends it, so that no older state is served.
  absl::StatusOr<std::optional<Loaded>> Load(HostDevice& host, ThreadPool& threads,
                                             std::vector<std::string>& damage,
                                             Reading reading = Reading::kCopied);
  // Says that what Load gave is being served. Otherwise the checkpoints that are here hold what no
  // later one will, and the next Write marks them to be kept for good.
  void Adopt(const Loaded& loaded);

  absl::StatusOr<RunCheckpoints> ListRun();
  // Reads one that ListRun gave, and sets it aside if it is damaged.
  absl::StatusOr<Loaded> LoadEarlier(const std::string& checkpoint, HostDevice& host,
                                     Reading reading);
  // Makes it the newest, under another path.
  absl::Status Promote(Checkpoint& checkpoint);

  // Adds a checkpoint of `version`, which is on the host. It fills in the manifest's files.
  absl::StatusOr<Checkpoint> Write(CheckpointManifest manifest, const Version& version,
                                   const std::atomic<bool>& cancel);
  // Gives a checkpoint a new manifest, for a run that has changed in all but its version.
  absl::Status Amend(const Checkpoint& checkpoint);
  absl::Status Mark(const std::string& checkpoint, Sequel sequel);
  bool IsMarked(const std::string& checkpoint, Sequel sequel);
  // The newest that was set aside as damaged since the last deletion, or empty.
  std::string NewestDamaged();
  // Whether its files are there. It does not read them.
  bool Has(const Checkpoint& checkpoint);
  // Forgets what it knows of the checkpoints here, after somebody else has changed them.
  void ForgetContents();
  // Removes the checkpoints that the retention does not cover, but for those that are `needed`.
  absl::Status Rotate(const std::set<std::string>& needed = {});

  // Keeps Load from finding the checkpoints that are here. Returns whether it would have.
  absl::StatusOr<bool> MarkDeleted();
  // Removes the folder. Returns whether there was one.
  absl::StatusOr<bool> Erase();

 private:
  struct Summary {
    std::string run_id;
    int64_t step;
    int64_t last_step;  // The last that was answered.
  };

  // Null if its manifest is not understood.
  const Summary* SummaryOf(const std::string& checkpoint);

  // Readies the folder for a change.
  absl::StatusOr<Listing> Prepare();
  absl::StatusOr<Loaded> Read(const std::string& checkpoint, HostDevice& host, ThreadPool& threads,
                              Reading reading);
  absl::StatusOr<Version> Copy(const Checkpoint& checkpoint, HostDevice& host, ThreadPool& threads,
                               bool within_budget);
  void NoteConstants(const Checkpoint& checkpoint, const Version& version);
  size_t CopiesOfConstants() const;

  StateFolder& state_;
  FileSystem& files_;
  const std::string path_;
  const Retention retention_;
  bool adopted_ = false;
  std::vector<std::string> to_keep_;          // Checkpoints that the next Write marks.
  std::map<std::string, Summary> summaries_;  // By path, so that Rotate reads each just once.
  std::weak_ptr<const Buffer> constants_;
  std::deque<ConstantsFile> copies_;  // Of `constants_`, in the last checkpoints, oldest first.
};

}  // namespace ema

#endif  // EMA_SERVER_STORAGE_CHECKPOINT_MODEL_FOLDER_H_
