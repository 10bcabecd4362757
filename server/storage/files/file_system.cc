#include "server/storage/files/file_system.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <climits>
#include <filesystem>
#include <utility>

#include "common/base/status.h"
#include "common/base/stopwatch.h"

namespace ema {
namespace {

constexpr mode_t kFileMode = 0660;
constexpr mode_t kFolderMode = 0770;
// How far a file's writes may run ahead of the disk. It bounds the last sync, which shows no
// progress, and so would look like a hang on a slow disk.
constexpr int64_t kMostUnwrittenBytes = int64_t{128} << 20;

std::atomic<uint64_t> operations = 0;

absl::Status Failure(const char* action, const std::string& path) {
  const int error = errno;
  const std::string what = absl::StrCat("cannot ", action, " ", path);
  errno = error;
  absl::Status status = ErrnoError(what);
  return error == ENOENT ? absl::NotFoundError(status.message()) : status;
}

// Calls preadv or pwritev until every part is done. Returns the bytes moved, which are too few at
// the end of a file, or -1.
int64_t Transfer(decltype(preadv) call, const Fd& fd, int64_t offset,
                 std::span<const Bytes> parts) {
  std::vector<iovec> vectors;
  for (const Bytes part : parts) {
    if (!part.empty()) vectors.push_back({part.data(), part.size()});
  }
  int64_t total = 0;
  for (std::span left(vectors); !left.empty();) {
    const auto count = static_cast<int>(std::min<size_t>(left.size(), IOV_MAX));
    const ssize_t moved = call(fd.get(), left.data(), count, offset + total);
    if (moved < 0 && errno == EINTR) continue;
    if (moved <= 0) return moved < 0 ? -1 : total;
    ++operations;
    total += moved;
    for (auto rest = static_cast<size_t>(moved); rest > 0;) {
      const size_t taken = std::min(rest, left[0].iov_len);
      left[0] = {static_cast<char*>(left[0].iov_base) + taken, left[0].iov_len - taken};
      rest -= taken;
      if (left[0].iov_len == 0) left = left.subspan(1);
    }
  }
  return total;
}

int64_t SizeOf(std::span<const Bytes> parts) {
  int64_t size = 0;
  for (const Bytes part : parts) size += std::ssize(part);
  return size;
}

absl::StatusOr<Fd> TakeLock(Fd fd, int kind, const std::string& path) {
  if (flock(fd.get(), kind | LOCK_NB) == 0) return fd;
  if (errno == EWOULDBLOCK) return absl::AlreadyExistsError(path + " is locked");
  const bool unsupported = errno == ENOSYS || errno == ENOLCK || errno == EOPNOTSUPP;
  absl::Status status = Failure("lock", path);
  return unsupported ? absl::UnimplementedError(status.message()) : status;
}

class RealNewFile final : public NewFile {
 public:
  RealNewFile(Fd fd, std::string path) : fd_(std::move(fd)), path_(std::move(path)) {}

  absl::Status Append(std::span<const Bytes> parts) override {
    const int64_t bytes = SizeOf(parts);
    errno = ENOSPC;  // For a write that takes nothing, and gives no reason.
    if (Transfer(pwritev, fd_, size_, parts) != bytes) return Failure("write", path_);
    // The disk starts now, so that gigabytes of dirty pages do not stall the trainer's own writes.
    sync_file_range(fd_.get(), size_, bytes, SYNC_FILE_RANGE_WRITE);
    size_ += bytes;
    const int64_t due = size_ - kMostUnwrittenBytes;
    // A failed write is reported only once, so the sync would not tell of it again.
    if (due > 0 && sync_file_range(fd_.get(), 0, due, SYNC_FILE_RANGE_WAIT_BEFORE) != 0 &&
        (errno == EIO || errno == ENOSPC || errno == EDQUOT)) {
      return Failure("write", path_);
    }
    return absl::OkStatus();
  }

  absl::Status Sync() override {
    if (fsync(fd_.get()) != 0) return Failure("sync", path_);
    ++operations;
    return absl::OkStatus();
  }

 private:
  const Fd fd_;
  const std::string path_;
  int64_t size_ = 0;
};

class RealStoredFile final : public StoredFile {
 public:
  RealStoredFile(Fd fd, std::string path, int64_t size)
      : fd_(std::move(fd)), path_(std::move(path)), size_(size) {}

  int64_t size() const override { return size_; }

  void Prefetch(int64_t offset, int64_t bytes) const override {
    posix_fadvise(fd_.get(), offset, bytes, POSIX_FADV_WILLNEED);
  }

  absl::Status Read(int64_t offset, std::span<const Bytes> parts) const override {
    const int64_t read = Transfer(preadv, fd_, offset, parts);
    if (read == SizeOf(parts)) return absl::OkStatus();
    if (read >= 0) return absl::DataLossError(path_ + " is cut short");
    // A bad sector, or a file system whose own checksum has failed.
    const bool damaged = errno == EIO || errno == EBADMSG || errno == EUCLEAN;
    absl::Status status = Failure("read", path_);
    return damaged ? absl::DataLossError(status.message()) : status;
  }

  absl::StatusOr<Fd> Descriptor() const override {
    Fd copy(fcntl(fd_.get(), F_DUPFD_CLOEXEC, 0));
    if (!copy.valid()) return Failure("open", path_);
    return copy;
  }

 private:
  const Fd fd_;
  const std::string path_;
  const int64_t size_;
};

class Real final : public FileSystem {
 public:
  absl::Status CreateFolder(const std::string& path) override {
    std::error_code ignored;
    if (std::filesystem::is_directory(path, ignored)) return absl::OkStatus();
    if (mkdir(path.c_str(), kFolderMode) == 0) return absl::OkStatus();
    absl::Status status = Failure("create the folder", path);
    // Another process may have created it meanwhile.
    if (std::filesystem::is_directory(path, ignored)) return absl::OkStatus();
    return status;
  }

  absl::StatusOr<std::vector<std::string>> List(const std::string& path) override {
    std::vector<std::string> names;
    std::error_code error;
    for (std::filesystem::directory_iterator entry(path, error), end; !error && entry != end;
         entry.increment(error)) {
      names.push_back(entry->path().filename());
    }
    if (!error) return names;
    errno = error.value() == ENOTDIR ? ENOENT : error.value();
    return Failure("list", path);
  }

  absl::Status SyncFolder(const std::string& path) override {
    const Fd fd(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    // Some file systems cannot sync a folder, and the state folder's parent may not be readable.
    if (fd.valid() ? fsync(fd.get()) == 0 || errno == EINVAL : errno == EACCES) {
      return absl::OkStatus();
    }
    return Failure("sync", path);
  }

  absl::StatusOr<FileInfo> Stat(const std::string& path) override {
    struct stat info{};
    if (lstat(path.c_str(), &info) != 0) return Failure("look at", path);
    const double written =
        static_cast<double>(info.st_mtim.tv_sec) + 1e-9 * static_cast<double>(info.st_mtim.tv_nsec);
    const double now = 1e-9 * static_cast<double>(NanosecondsSince1970());
    return FileInfo{S_ISDIR(info.st_mode), info.st_size, info.st_ino, std::max(now - written, 0.0)};
  }

  absl::StatusOr<DiskSpace> SpaceAt(const std::string& path) override {
    struct statvfs info{};
    if (statvfs(path.c_str(), &info) != 0) return Failure("look at", path);
    // As df counts, without the blocks that are kept for root.
    const uint64_t usable = info.f_blocks - info.f_bfree + info.f_bavail;
    return DiskSpace{static_cast<int64_t>(info.f_bavail * info.f_frsize),
                     static_cast<int64_t>(usable * info.f_frsize)};
  }

  absl::StatusOr<std::unique_ptr<NewFile>> Create(const std::string& path) override {
    Fd fd(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, kFileMode));
    if (!fd.valid()) return Failure("create", path);
    return std::make_unique<RealNewFile>(std::move(fd), path);
  }

  absl::StatusOr<std::unique_ptr<StoredFile>> Open(const std::string& path) override {
    Fd fd(open(path.c_str(), O_RDONLY | O_CLOEXEC));
    if (!fd.valid()) return Failure("open", path);
    EMA_ASSIGN_OR_RETURN(const int64_t size, FileSize(fd));
    return std::make_unique<RealStoredFile>(std::move(fd), path, size);
  }

  absl::Status Link(const std::string& from, const std::string& to) override {
    return link(from.c_str(), to.c_str()) == 0 ? absl::OkStatus() : Failure("link", from);
  }

  absl::Status Rename(const std::string& from, const std::string& to) override {
    return rename(from.c_str(), to.c_str()) == 0 ? absl::OkStatus() : Failure("rename", from);
  }

  absl::Status Remove(const std::string& path) override {
    std::error_code error;
    std::filesystem::remove_all(path, error);
    errno = error.value();
    return error ? Failure("remove", path) : absl::OkStatus();
  }

  absl::StatusOr<Fd> Lock(const std::string& path) override {
    Fd fd(open(path.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, kFileMode));
    if (fd.valid()) return TakeLock(std::move(fd), LOCK_EX, path);
    absl::Status unwritable = Failure("open", path);
    // Over NFS, a file that is open for reading takes only a shared lock.
    Fd reader(open(path.c_str(), O_RDONLY | O_NOFOLLOW | O_CLOEXEC));
    absl::Status taken = TakeLock(std::move(reader), LOCK_SH, path).status();
    return absl::IsAlreadyExists(taken) ? taken : unwritable;
  }

  absl::StatusOr<Fd> LockFolder(const std::string& path) override {
    Fd fd(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    if (!fd.valid()) return Failure("open", path);
    return TakeLock(std::move(fd), LOCK_EX, path);
  }

  bool IsGone(const Fd& lock, const std::string& path) override {
    struct stat held{};
    struct stat there{};
    if (fstat(lock.get(), &held) != 0 || stat(path.c_str(), &there) != 0) {
      return errno == ENOENT || errno == ENOTDIR || errno == ESTALE;
    }
    return held.st_dev != there.st_dev || held.st_ino != there.st_ino;
  }
};

}  // namespace

absl::Status WriteText(FileSystem& files, const std::string& path, std::string text) {
  EMA_ASSIGN_OR_RETURN(const std::unique_ptr<NewFile> file, files.Create(path));
  if (!text.empty()) EMA_RETURN_IF_ERROR(file->Append(std::array{BytesOf(text)}));
  return file->Sync();
}

absl::Status ReplaceText(FileSystem& files, const std::string& folder, const char* file,
                         std::string text) {
  const std::string path = folder + file;
  EMA_RETURN_IF_ERROR(WriteText(files, path + kPartialSuffix, std::move(text)));
  EMA_RETURN_IF_ERROR(files.Rename(path + kPartialSuffix, path));
  return files.SyncFolder(folder);
}

int64_t BytesUnder(FileSystem& files, const std::string& path, std::set<uint64_t>& counted) {
  const absl::StatusOr<FileInfo> info = files.Stat(path);
  if (!info.ok()) return 0;
  if (!info->is_folder) return counted.insert(info->inode).second ? info->bytes : 0;
  int64_t bytes = 0;
  for (const std::string& name : files.List(path).value_or(std::vector<std::string>())) {
    bytes += BytesUnder(files, absl::StrCat(path, "/", name), counted);
  }
  return bytes;
}

uint64_t DiskOperations() { return operations; }

FileSystem& RealFileSystem() {
  static Real real;
  return real;
}

}  // namespace ema
