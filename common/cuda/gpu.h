// One GPU of this process, with statuses for errors and an owner for each resource.

#ifndef EMA_COMMON_CUDA_GPU_H_
#define EMA_COMMON_CUDA_GPU_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "common/cuda/driver.h"

namespace ema::cuda {

// An IPC handle exposes whole blocks of this size, so memory that is exported is a multiple of it.
inline constexpr int64_t kBlockBytes = int64_t{2} << 20;

// A CUstream. Null is the default stream.
using Stream = void*;

// A stream, an event or a pin, which is released with its last copy.
using Handle = std::shared_ptr<void>;
// GPU memory, which is freed or unmapped likewise. That waits for the GPU's work.
using Memory = std::shared_ptr<std::byte>;

struct Range {
  const std::byte* data;
  int64_t size;
};

enum class Direction : uint8_t { kToGpu, kToHost, kOnGpu };

struct GpuId {
  std::string name() const { return "cuda:" + std::to_string(ordinal); }

  int ordinal;       // In this process.
  std::string uuid;  // As nvidia-smi shows it, and the same in every process.
};

// Whether `device` is "cuda", "cuda:N" or a UUID.
bool NamesGpu(absl::string_view device);

// Says why not, if this process has no such GPU. It creates no context.
absl::StatusOr<GpuId> FindGpu(absl::string_view device);

// Works in the GPU's primary context, which is PyTorch's, and leaves each thread's current context
// as it was. A cheap value. Thread-safe.
class Gpu {
 public:
  // Creates the context if need be. It lasts as long as the process.
  static absl::StatusOr<Gpu> Open(int ordinal);

  bool uses_system_driver() const { return driver_->is_system; }

  absl::StatusOr<int64_t> FreeBytes() const;
  absl::StatusOr<Memory> Allocate(int64_t bytes) const;
  // Only copies to and from pinned host memory run while the caller goes on.
  absl::StatusOr<Handle> Pin(std::byte* host, int64_t bytes) const;

  // The allocation that holds `address`.
  absl::StatusOr<Range> AllocationOf(const std::byte* address) const;
  // Unlike its address, this is never that of an allocation that was freed.
  absl::StatusOr<uint64_t> AllocationId(const std::byte* address) const;
  bool CanExport(const std::byte* address) const;
  // `base` starts an allocation, which must not be freed while another process has it imported.
  absl::StatusOr<IpcHandle> Export(const std::byte* base) const;
  absl::StatusOr<Memory> Import(const IpcHandle& handle) const;

  // It does not wait for the default stream.
  absl::StatusOr<Handle> NewStream() const;
  absl::StatusOr<Handle> NewEvent() const;
  // One that notes when its stream passes it.
  absl::StatusOr<Handle> NewTimedEvent() const;

  // These put work on a stream. With host memory that is not pinned, Copy may wait for the stream,
  // and still is not sure to have finished.
  absl::Status Copy(Direction direction, std::byte* to, const std::byte* from, int64_t bytes,
                    Stream stream) const;
  absl::Status Record(const Handle& event, Stream stream) const;
  absl::Status MakeWait(Stream stream, const Handle& event) const;
  absl::Status Launch(void* kernel, int64_t blocks, int threads, void* argument,
                      Stream stream) const;

  // Whether work put on `stream` goes into a CUDA graph instead of running.
  absl::StatusOr<bool> IsCapturing(Stream stream) const;
  absl::StatusOr<bool> IsDone(const Handle& event) const;
  // Both are timed events that are done.
  absl::StatusOr<double> SecondsBetween(const Handle& first, const Handle& second) const;
  // The calling thread sleeps until then.
  absl::Status Wait(const Handle& event) const;
  // The same, for all that is on `stream` now. It records `event`.
  absl::Status Finish(Stream stream, const Handle& event) const;

  // Both last as long as the context. `release` is the major release of CUDA that compiled `image`.
  absl::StatusOr<void*> LoadModule(const void* image, int release) const;
  absl::StatusOr<void*> FindKernel(void* module, const char* name) const;

 private:
  Gpu(const Driver* driver, void* context) : driver_(driver), context_(context) {}

  template <class Function, class... Arguments>
  int Call(Function Driver::* function, Arguments... arguments) const;
  template <class Function, class... Arguments>
  absl::Status Try(absl::string_view action, Function Driver::* function,
                   Arguments... arguments) const;
  absl::StatusOr<Handle> CreateEvent(unsigned flags) const;
  template <class T>
  std::shared_ptr<T> Own(void* resource, int (*Driver::*release)(void*)) const;

  const Driver* driver_;
  void* context_;
};

}  // namespace ema::cuda

#endif  // EMA_COMMON_CUDA_GPU_H_
