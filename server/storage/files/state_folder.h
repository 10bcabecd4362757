// The folder of one daemon's checkpoints: its lock, and a folder for each model's name.

#ifndef EMA_SERVER_STORAGE_FILES_STATE_FOLDER_H_
#define EMA_SERVER_STORAGE_FILES_STATE_FOLDER_H_

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/mutex.h"
#include "server/storage/files/file_system.h"

namespace ema {

inline constexpr const char* kKeepFile = "/keep";
inline constexpr const char* kArchiveFolder = "/archive";

// Thread-safe.
class StateFolder {
 public:
  // `path` is absolute, and `files` outlives it. Touches nothing yet. One that is `read_only`
  // can never be claimed. `prepare`, if set, comes before each claim of a folder that was lost.
  StateFolder(FileSystem& files, std::string path, bool read_only = false,
              std::function<absl::Status()> prepare = nullptr)
      : files_(files),
        path_(std::move(path)),
        read_only_(read_only),
        prepare_(std::move(prepare)) {}

  FileSystem& files() const { return files_; }
  const std::string& path() const { return path_; }
  std::string models_path() const { return path_ + "/models"; }

  // Creates and locks the folder, unless the one that an earlier call locked is still there.
  // Nothing may be changed in it unless this succeeds. ALREADY_EXISTS if another daemon has it.
  absl::Status Claim();
  // Whether it was claimed on a file system that has no locks.
  bool IsUnguarded() const;

  // Whatever bytes the name has, this is a folder of its own inside models_path.
  std::string PathOf(const std::string& model) const;
  // The paths of this model and of its shards begin with one of these, as may some others.
  std::array<std::string, 2> StartsOfFamily(const std::string& model) const;
  // Claims, and makes a folder that PathOf gave durable.
  absl::Status CreateModelFolder(const std::string& path);
  // Claims, and renames a checkpoint or an entry that is damaged, so that it is listed no more.
  absl::Status SetAside(const std::string& path);
  // The paths of the models' folders.
  absl::StatusOr<std::vector<std::string>> ListModels() const;

  // The highest number that a daemon with this folder has given a trainer, or 0.
  absl::StatusOr<int64_t> ReadOrder();
  // Claims, and makes `since` durable as that number, unless it is already.
  absl::Status WriteOrder(int64_t since);

 private:
  bool IsLost() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status TakeLocks() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status CreateWithParents(const std::string& path) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  FileSystem& files_;
  const std::string path_;
  const bool read_only_;
  const std::function<absl::Status()> prepare_;
  mutable Mutex mutex_;
  std::optional<Fd> folder_lock_ ABSL_GUARDED_BY(mutex_);
  std::optional<Fd> lock_ ABSL_GUARDED_BY(mutex_);
  std::set<std::string> unsynced_ ABSL_GUARDED_BY(mutex_);
  bool claimed_ ABSL_GUARDED_BY(mutex_) = false;
  bool was_lost_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace ema

#endif  // EMA_SERVER_STORAGE_FILES_STATE_FOLDER_H_
