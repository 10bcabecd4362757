// File descriptors, mappings and sealed memory files, each with one owner.

#ifndef EMA_COMMON_OS_MEMFD_H_
#define EMA_COMMON_OS_MEMFD_H_

#include <cstddef>
#include <cstdint>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace ema {

class Fd {
 public:
  Fd() = default;
  explicit Fd(int fd) : fd_(fd) {}
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Fd& operator=(Fd&& other) noexcept;
  ~Fd();

  int get() const { return fd_; }
  bool valid() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

class Mapping {
 public:
  enum class Access : uint8_t {
    kRead,
    kWrite,
    kPrivate,  // Writes stay in this process.
  };

  // `size` is above 0 and `offset` is a multiple of the page size.
  static absl::StatusOr<Mapping> OfFile(const Fd& fd, int64_t size, Access access,
                                        int64_t offset = 0);
  static absl::StatusOr<Mapping> Anonymous(int64_t size);

  Mapping() = default;
  Mapping(Mapping&& other) noexcept;
  Mapping& operator=(Mapping&& other) noexcept;
  ~Mapping();

  std::byte* data() const { return data_; }
  int64_t size() const { return size_; }

  // Backs a writable mapping with memory now, since a first touch is several times slower than a
  // later one. It changes no value, so other threads may be writing.
  void Prefault() const;

  // Backs a shared, writable mapping with huge pages now, as far as the kernel will. Most systems
  // give shared memory none unasked. They are several times faster to touch first, to map in
  // another process and to free. It changes no value, so other threads may be writing.
  void TakeHugePages() const;

  // Puts the pages of `other`, which has the same size, at this address in one step.
  // Async-signal-safe. On failure nothing changes.
  bool TakePagesOf(Mapping& other);

 private:
  Mapping(void* data, int64_t size) : data_(static_cast<std::byte*>(data)), size_(size) {}

  std::byte* data_ = nullptr;
  int64_t size_ = 0;
};

int64_t PageSize();

// Backs part of a writable mapping with memory in one call, which is faster than a fault for each
// page. It changes no value. Where it does nothing, the faults do the work.
void TouchPages(std::byte* data, int64_t size);

// A RESOURCE_EXHAUSTED error unless the machine and the cgroups can give `bytes`. Memory files are
// backed lazily, so without this check the answer would come from the out-of-memory killer.
absl::Status CheckMemoryAvailable(int64_t bytes);
// The same for the machine alone.
absl::Status CheckMachineMemory(int64_t bytes);

// A memory file of `size` bytes whose size can never change. `name` shows in /proc.
absl::StatusOr<Fd> CreateMemfd(const char* name, int64_t size);

// Checks that reading `size` bytes of another process's `fd` can never raise SIGBUS.
absl::Status CheckSealedMemfd(const Fd& fd, uint64_t size);

absl::StatusOr<int64_t> FileSize(const Fd& fd);

}  // namespace ema

#endif  // EMA_COMMON_OS_MEMFD_H_
