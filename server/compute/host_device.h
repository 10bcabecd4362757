#ifndef EMA_SERVER_COMPUTE_HOST_DEVICE_H_
#define EMA_SERVER_COMPUTE_HOST_DEVICE_H_

#include "common/os/thread_pool.h"
#include "server/compute/device.h"
#include "server/compute/memory_budget.h"

namespace ema {

// Shadows in host memory, updated by a pool of threads. Given no tracks, Blend only checks.
class HostDevice final : public Device {
 public:
  explicit HostDevice(int threads, int64_t budget_bytes = MemoryBudget::kUnlimited)
      : pool_(threads), budget_(budget_bytes) {}

  // Allocate charges it, but neither that nor CheckRoom asks it.
  MemoryBudget& budget() { return budget_; }
  ThreadPool& pool() { return pool_; }

  std::string name() const override { return "cpu"; }
  absl::Status CheckRoom(int64_t bytes) const override;
  absl::StatusOr<std::unique_ptr<Buffer>> Allocate(int64_t bytes) override;
  absl::StatusOr<std::unique_ptr<Buffer>> AllocateTrack(int64_t bytes) override;
  void AddCache(const std::weak_ptr<Cache>& cache) override { budget_.AddCache(cache); }
  absl::StatusOr<BlendResult> Blend(std::span<const BlendInput> inputs,
                                    std::span<const BlendTrack> tracks, Dtype shadow,
                                    const std::function<void()>& progress) override;
  absl::StatusOr<std::optional<size_t>> CopyOut(std::span<const Conversion> copies) override;

  static bool AllFinite(const std::byte* data, Dtype dtype, int64_t elements);

 private:
  absl::StatusOr<std::unique_ptr<Buffer>> AllocateWith(int64_t bytes, int64_t uncounted);

  ThreadPool pool_;
  mutable MemoryBudget budget_;
};

}  // namespace ema

#endif  // EMA_SERVER_COMPUTE_HOST_DEVICE_H_
