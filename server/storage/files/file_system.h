// The seam between checkpoints and the disk. Tests put a disk behind it that fails or loses power.

#ifndef EMA_SERVER_STORAGE_FILES_FILE_SYSTEM_H_
#define EMA_SERVER_STORAGE_FILES_FILE_SYSTEM_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/os/memfd.h"

namespace ema {

using Bytes = std::span<std::byte>;

inline Bytes BytesOf(std::string& text) { return std::as_writable_bytes(std::span(text)); }

// For one thread.
class NewFile {
 public:
  virtual ~NewFile() = default;

  virtual absl::Status Append(std::span<const Bytes> parts) = 0;
  // Makes its bytes durable, and not its name.
  virtual absl::Status Sync() = 0;
};

// Thread-safe.
class StoredFile {
 public:
  virtual ~StoredFile() = default;

  virtual int64_t size() const = 0;
  // Says that these bytes will be read soon.
  virtual void Prefetch(int64_t offset, int64_t bytes) const = 0;
  // Fills all of `parts`. DATA_LOSS if the file ends first, or the disk cannot read it.
  virtual absl::Status Read(int64_t offset, std::span<const Bytes> parts) const = 0;
  // One of its own, which can only read.
  virtual absl::StatusOr<Fd> Descriptor() const = 0;
};

struct FileInfo {
  bool is_folder = false;
  int64_t bytes = 0;
  uint64_t inode = 0;
  double age_seconds = 0;  // Since it was last written.
};

struct DiskSpace {
  int64_t free_bytes = 0;
  int64_t total_bytes = 0;
};

// A change to a folder's names is durable only after SyncFolder. A path that does not exist is
// NOT_FOUND. What is created has the access that the umask leaves to the user and the group.
// Thread-safe.
class FileSystem {
 public:
  virtual ~FileSystem() = default;

  // OK if it is there already.
  virtual absl::Status CreateFolder(const std::string& path) = 0;
  // The names in a folder, in any order.
  virtual absl::StatusOr<std::vector<std::string>> List(const std::string& path) = 0;
  virtual absl::Status SyncFolder(const std::string& path) = 0;
  // It does not follow a link.
  virtual absl::StatusOr<FileInfo> Stat(const std::string& path) = 0;
  virtual absl::StatusOr<DiskSpace> SpaceAt(const std::string& path) = 0;

  // Empties a file that is there.
  virtual absl::StatusOr<std::unique_ptr<NewFile>> Create(const std::string& path) = 0;
  virtual absl::StatusOr<std::unique_ptr<StoredFile>> Open(const std::string& path) = 0;

  // Gives a file a second name.
  virtual absl::Status Link(const std::string& from, const std::string& to) = 0;
  // Within one folder, in one step.
  virtual absl::Status Rename(const std::string& from, const std::string& to) = 0;
  // With all that is in it. OK if there is nothing.
  virtual absl::Status Remove(const std::string& path) = 0;

  // Locks a file, which it creates if need be, until the result is closed or the process ends.
  // ALREADY_EXISTS if another has the lock, and UNIMPLEMENTED if the file system has no locks.
  // The first also holds for a file that it can only read.
  virtual absl::StatusOr<Fd> Lock(const std::string& path) = 0;
  // The same for a folder, which need only be readable. Other machines may not see this lock.
  virtual absl::StatusOr<Fd> LockFolder(const std::string& path) = 0;
  // Whether what `lock` was taken on has been removed from `path`, or replaced there.
  virtual bool IsGone(const Fd& lock, const std::string& path) = 0;
};

FileSystem& RealFileSystem();

// Ends the name of what is being written or removed, and is of no use after a crash.
inline constexpr const char* kPartialSuffix = ".partial";

// Writes and syncs a file.
absl::Status WriteText(FileSystem& files, const std::string& path, std::string text);
// Gives a file of `folder` a new text, durably and in one step. `file` begins with a slash.
absl::Status ReplaceText(FileSystem& files, const std::string& folder, const char* file,
                         std::string text);

// The size of the files at or under `path`, but for those in `counted`, to which it adds the rest.
// What cannot be read counts as empty.
int64_t BytesUnder(FileSystem& files, const std::string& path, std::set<uint64_t>& counted);

// How many of its reads, writes and syncs have ended. It stands still while the disk hangs.
uint64_t DiskOperations();

}  // namespace ema

#endif  // EMA_SERVER_STORAGE_FILES_FILE_SYSTEM_H_
