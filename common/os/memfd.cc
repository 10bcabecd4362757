#include "common/os/memfd.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <string>

#include "common/base/status.h"
#include "common/os/cgroup.h"
#include "common/os/process_limits.h"

namespace ema {
namespace {

// MADV_POPULATE_WRITE, from Linux 5.14, which older C libraries do not name.
constexpr int kPopulateWrite = 23;
// MADV_COLLAPSE, from Linux 6.1.
constexpr int kCollapse = 25;
constexpr int64_t kHugePage = int64_t{2} << 20;

int64_t ToNextHugePage(const void* address, int64_t offset = 0) {
  return static_cast<int64_t>((offset - reinterpret_cast<uintptr_t>(address)) % kHugePage);
}

// At an address where the file's huge pages can be mapped whole.
void* MapAligned(const Fd& fd, int64_t size, int protection, int flags, int64_t offset) {
  const int64_t pages = (size + PageSize() - 1) / PageSize() * PageSize();
  void* room = size < kHugePage ? MAP_FAILED
                                : mmap(nullptr, pages + kHugePage, PROT_NONE,
                                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (room == MAP_FAILED) return mmap(nullptr, size, protection, flags, fd.get(), offset);
  const int64_t before = ToNextHugePage(room, offset);
  std::byte* start = static_cast<std::byte*>(room) + before;
  if (before > 0) munmap(room, before);
  munmap(start + pages, kHugePage - before);
  void* data = mmap(start, size, protection, flags | MAP_FIXED, fd.get(), offset);
  if (data == MAP_FAILED) {
    const int error = errno;
    munmap(start, pages);
    errno = error;
  }
  return data;
}

}  // namespace

Fd& Fd::operator=(Fd&& other) noexcept {
  const Fd old(std::exchange(fd_, std::exchange(other.fd_, -1)));
  return *this;
}

Fd::~Fd() {
  if (fd_ >= 0) close(fd_);
}

absl::StatusOr<Mapping> Mapping::OfFile(const Fd& fd, int64_t size, Access access, int64_t offset) {
  EMA_RETURN_IF_ERROR(CheckAddressSpace(size, access == Access::kPrivate ? size : 0));
  const int protection = access == Access::kRead ? PROT_READ : PROT_READ | PROT_WRITE;
  const int flags = access == Access::kPrivate ? MAP_PRIVATE | MAP_NORESERVE : MAP_SHARED;
  void* data = MapAligned(fd, size, protection, flags, offset);
  if (data == MAP_FAILED) return ErrnoError(absl::StrCat("cannot map ", size, " bytes"));
  return Mapping(data, size);
}

absl::StatusOr<Mapping> Mapping::Anonymous(int64_t size) {
  EMA_RETURN_IF_ERROR(CheckAddressSpace(size, size));
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) return ErrnoError(absl::StrCat("cannot allocate ", size, " bytes"));
  // A first touch is several times faster in huge pages. It is only advice.
  madvise(data, size, MADV_HUGEPAGE);
  return Mapping(data, size);
}

Mapping::Mapping(Mapping&& other) noexcept
    : data_(std::exchange(other.data_, nullptr)), size_(std::exchange(other.size_, 0)) {}

Mapping& Mapping::operator=(Mapping&& other) noexcept {
  Mapping incoming(std::move(other));
  std::swap(data_, incoming.data_);
  std::swap(size_, incoming.size_);
  return *this;
}

Mapping::~Mapping() {
  if (data_ != nullptr) munmap(data_, size_);
}

void Mapping::Prefault() const {
  // The kernel locks the address space for each call, so short calls let other threads map.
  constexpr int64_t kStride = int64_t{2} << 20;
  for (int64_t start = 0; start < size_; start += kStride) {
    const int64_t length = std::min(kStride, size_ - start);
    if (madvise(data_ + start, length, kPopulateWrite) == 0 || errno != EINVAL) continue;
    for (int64_t page = start; page < start + length; page += PageSize()) {
      __atomic_fetch_or(reinterpret_cast<volatile uint8_t*>(data_ + page), 0, __ATOMIC_RELAXED);
    }
  }
}

void Mapping::TakeHugePages() const {
  constexpr int64_t kStride = 8 * kHugePage;
  for (int64_t start = ToNextHugePage(data_); start + kHugePage <= size_; start += kStride) {
    const int64_t length = std::min(kStride, (size_ - start) / kHugePage * kHugePage);
    // The kernel leaves alone a huge page with nothing in it yet.
    for (int64_t page = start; page < start + length; page += kHugePage) {
      __atomic_fetch_or(reinterpret_cast<volatile uint8_t*>(data_ + page), 0, __ATOMIC_RELAXED);
    }
    // After any other failure, each further call would search the memory again in vain.
    if (madvise(data_ + start, length, kCollapse) != 0 && errno != EAGAIN) return;
  }
}

void TouchPages(std::byte* data, int64_t size) {
  if (size < 2 * PageSize()) return;
  const size_t into_page = reinterpret_cast<uintptr_t>(data) % PageSize();
  madvise(data - into_page, size + into_page, kPopulateWrite);
}

bool Mapping::TakePagesOf(Mapping& other) {
  if (mremap(other.data_, size_, size_, MREMAP_MAYMOVE | MREMAP_FIXED, data_) == MAP_FAILED) {
    return false;
  }
  other.data_ = nullptr;
  other.size_ = 0;
  return true;
}

int64_t PageSize() {
  static const int64_t size = sysconf(_SC_PAGESIZE);
  return size;
}

absl::Status CheckMemoryAvailable(int64_t bytes) {
  EMA_RETURN_IF_ERROR(CheckCgroupMemory(bytes));
  return CheckMachineMemory(bytes);
}

absl::Status CheckMachineMemory(int64_t bytes) {
  std::ifstream meminfo("/proc/meminfo");
  std::string word;
  while (meminfo >> word && word != "MemAvailable:") {
  }
  int64_t kibibytes = 0;
  if (!(meminfo >> kibibytes) || bytes <= kibibytes * 1024) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat("it needs ", bytes, " bytes of memory, and ",
                                                   kibibytes * 1024, " are available"));
}

absl::StatusOr<Fd> CreateMemfd(const char* name, int64_t size) {
  EMA_RETURN_IF_ERROR(CheckMemoryAvailable(size));
  EMA_RETURN_IF_ERROR(CheckFileSize(size));
  Fd fd(memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!fd.valid() || ftruncate(fd.get(), size) != 0 ||
      fcntl(fd.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) != 0) {
    return ErrnoError(absl::StrCat("cannot create ", size, " bytes of shared memory"));
  }
  return fd;
}

absl::Status CheckSealedMemfd(const Fd& fd, uint64_t size) {
  const int seals = fcntl(fd.get(), F_GET_SEALS);
  struct statfs filesystem{};
  // A file of huge pages can be sealed too, but faults when the machine has none left.
  if (seals < 0 || fstatfs(fd.get(), &filesystem) != 0 || filesystem.f_type != TMPFS_MAGIC) {
    return InvalidError("the descriptor is not a memfd");
  }
  if ((seals & F_SEAL_SHRINK) == 0) {
    return InvalidError("the memfd is not sealed; add F_SEAL_SHRINK before offering it");
  }
  EMA_ASSIGN_OR_RETURN(const int64_t actual, FileSize(fd));
  if (size > static_cast<uint64_t>(actual)) {
    return InvalidError("the memfd is short: it holds ", actual, " bytes, not ", size);
  }
  return absl::OkStatus();
}

absl::StatusOr<int64_t> FileSize(const Fd& fd) {
  struct stat info{};
  if (fstat(fd.get(), &info) != 0) return ErrnoError("cannot read a descriptor's size");
  return info.st_size;
}

}  // namespace ema
