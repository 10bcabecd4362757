// The kernel counts a buffer's readers. Each gets an open file description of its own, with a read
// lock on it. That lock lasts as long as any descriptor or mapping of the description, in the
// reader or in its forked children, and not a moment longer, however they end.

#include "server/compute/host_buffer.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <atomic>
#include <string>
#include <utility>

#include "common/status.h"

namespace ema {
namespace {

struct flock WholeFile(int16_t type) {
  struct flock lock{};
  lock.l_type = type;
  lock.l_whence = SEEK_SET;
  return lock;
}

class HostBuffer final : public Buffer {
 public:
  HostBuffer(Fd fd, Mapping mapping, int64_t size, bool write_sealed)
      : fd_(std::move(fd)),
        mapping_(std::move(mapping)),
        size_(size),
        write_sealed_(write_sealed) {}

  std::byte* data() const override { return mapping_.data(); }
  int64_t size() const override { return size_; }
  void Prefault() override { mapping_.Prefault(); }

  absl::StatusOr<Fd> Open() const override {
    if (!write_sealed_) {
      return absl::UnimplementedError("this kernel cannot seal shared memory against writes");
    }
    Fd reader(open(absl::StrCat("/proc/self/fd/", fd_.get()).c_str(), O_RDONLY | O_CLOEXEC));
    if (!reader.valid()) return ErrnoError("cannot open a buffer for another process");
    return reader;
  }

  absl::StatusOr<Fd> Share() const override {
    EMA_ASSIGN_OR_RETURN(Fd reader, Open());
    struct flock lock = WholeFile(F_RDLCK);
    if (fcntl(reader.get(), F_OFD_SETLK, &lock) != 0) {
      return ErrnoError("cannot lock a buffer for a reader");
    }
    ever_shared_ = true;
    return reader;
  }

  bool IsShared() const override {
    if (!ever_shared_) return false;
    struct flock lock = WholeFile(F_WRLCK);
    return fcntl(fd_.get(), F_OFD_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
  }

 private:
  const Fd fd_;
  const Mapping mapping_;
  const int64_t size_;
  const bool write_sealed_;
  mutable std::atomic<bool> ever_shared_ = false;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Buffer>> AllocateHostBuffer(int64_t bytes) {
  const int64_t mapped = std::max<int64_t>(bytes, 1);
  EMA_ASSIGN_OR_RETURN(Fd fd, CreateMemfd("ema-shadow", mapped));
  EMA_ASSIGN_OR_RETURN(Mapping mapping, Mapping::OfFile(fd, mapped, Mapping::Access::kWrite));
  // A reader could open its descriptor again for writing, through /proc. The seal leaves the
  // mapping above as the only way to write.
  const bool write_sealed = fcntl(fd.get(), F_ADD_SEALS, F_SEAL_FUTURE_WRITE | F_SEAL_SEAL) == 0;
  return std::make_unique<HostBuffer>(std::move(fd), std::move(mapping), bytes, write_sealed);
}

}  // namespace ema
