#ifndef EMA_SERVER_COMPUTE_CUDA_GPU_DEVICE_H_
#define EMA_SERVER_COMPUTE_CUDA_GPU_DEVICE_H_

#include <functional>
#include <memory>
#include <string>

#include "common/base/mutex.h"
#include "common/cuda/gpu.h"
#include "server/compute/cuda/launcher.h"
#include "server/compute/host_device.h"

namespace ema {

// Shadows on one GPU. Its memory is too dear for spare buffers, so Blend first scans all its inputs
// and then updates in place.
//
// A fault in a kernel spoils the context, and every shadow in it, for good. The device then calls
// `on_failure` once, and answers every later call with UNAVAILABLE.
class GpuDevice final : public Device {
 public:
  using OnFailure = std::function<void(const absl::Status&)>;

  // `host` outlives it.
  static absl::StatusOr<std::unique_ptr<GpuDevice>> Open(const cuda::GpuId& id, HostDevice& host,
                                                         OnFailure on_failure);

  std::string name() const override;
  const std::string& uuid() const { return id_.uuid; }

  absl::Status CheckRoom(int64_t bytes) const override;
  absl::StatusOr<std::unique_ptr<Buffer>> Allocate(int64_t bytes) override;
  absl::StatusOr<BlendResult> Blend(std::span<const BlendInput> inputs,
                                    std::span<const BlendTrack> tracks, Dtype shadow,
                                    const std::function<void()>& progress) override;
  absl::StatusOr<std::optional<size_t>> CopyOut(std::span<const Conversion> copies) override;

  // Counts `reusable` bytes that are allocated already as free.
  absl::Status CheckRoom(int64_t bytes, int64_t reusable) const;
  absl::Status CopyIn(const Buffer& to, const std::byte* host);

  // Maps another process's allocation, on this GPU or a peer, and checks that it holds `bytes`.
  absl::StatusOr<cuda::Memory> Import(const cuda::IpcHandle& handle, uint64_t bytes);

 private:
  struct Kernels {
    void* scan;
    void* blend_float;
    void* blend_double;
    void* convert;
  };

  GpuDevice(cuda::GpuId id, const cuda::Gpu& gpu, HostDevice& host, OnFailure on_failure,
            const Kernels& kernels, Launcher updates, Launcher copies);

  absl::Status CheckUsable() const;
  absl::Status Fail(const absl::Status& cause) const;
  // Passes `status` on, unless the context turns out to be spoilt.
  absl::Status Diagnose(const absl::Status& status) const;

  const cuda::GpuId id_;
  const cuda::Gpu gpu_;
  HostDevice& host_;
  const OnFailure on_failure_;
  const Kernels kernels_;

  // Two, so that one model's snapshot does not delay another's update.
  Mutex updating_;
  Launcher updates_ ABSL_GUARDED_BY(updating_);
  Mutex copying_;
  Launcher copies_ ABSL_GUARDED_BY(copying_);

  mutable Mutex mutex_;
  mutable absl::Status failure_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ema

#endif  // EMA_SERVER_COMPUTE_CUDA_GPU_DEVICE_H_
