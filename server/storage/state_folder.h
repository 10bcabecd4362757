// The folder of one daemon's checkpoints: its lock, and a folder for each model's name.

#ifndef EMA_SERVER_STORAGE_STATE_FOLDER_H_
#define EMA_SERVER_STORAGE_STATE_FOLDER_H_

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/mutex.h"
#include "server/storage/file_system.h"

namespace ema {

// Ends the name of what is being written or removed, and is of no use after a crash.
inline constexpr const char* kPartialSuffix = ".partial";

// Thread-safe.
class StateFolder {
 public:
  // `path` is absolute, and `files` outlives it. Touches nothing yet. One that is `read_only`
  // can never be claimed.
  StateFolder(FileSystem& files, std::string path, bool read_only = false)
      : files_(files), path_(std::move(path)), read_only_(read_only) {}

  FileSystem& files() const { return files_; }
  const std::string& path() const { return path_; }
  std::string models_path() const { return path_ + "/models"; }

  // Creates and locks the folder, unless an earlier call has. Nothing may be changed in it until
  // this has succeeded. ALREADY_EXISTS if another daemon has it.
  absl::Status Claim();
  // Whether it was claimed on a file system that has no locks.
  bool IsUnguarded() const;

  // Whatever bytes the name has, this is a folder of its own inside models_path.
  std::string PathOf(const std::string& model) const;
  // Claims, and makes a folder that PathOf gave durable.
  absl::Status CreateModelFolder(const std::string& path);
  // The paths of the models' folders.
  absl::StatusOr<std::vector<std::string>> ListModels();

 private:
  absl::Status CreateWithParents(const std::string& path) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  FileSystem& files_;
  const std::string path_;
  const bool read_only_;
  mutable Mutex mutex_;
  std::optional<Fd> lock_ ABSL_GUARDED_BY(mutex_);
  std::set<std::string> unsynced_ ABSL_GUARDED_BY(mutex_);
  bool claimed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace ema

#endif  // EMA_SERVER_STORAGE_STATE_FOLDER_H_
