#include "server/compute/cuda/gpu_device.h"

#include <utility>
#include <vector>

#include "common/base/status.h"
#include "server/compute/cuda/kernel_image.h"
#include "server/compute/cuda/transfers.h"
#include "server/compute/libtorch/libtorch.h"

namespace ema {
namespace {

class GpuBuffer final : public Buffer {
 public:
  GpuBuffer(cuda::Memory memory, int64_t size) : memory_(std::move(memory)), size_(size) {}

  std::byte* data() const override { return memory_.get(); }
  int64_t size() const override { return size_; }
  void Prefault() override {}
  absl::StatusOr<Fd> Share(Claim /*claim*/) const override { return Open(); }
  absl::StatusOr<Fd> Open() const override {
    return absl::InternalError("GPU memory has no descriptor");
  }
  bool IsShared() const override { return false; }

 private:
  const cuda::Memory memory_;
  const int64_t size_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<GpuDevice>> GpuDevice::Open(const cuda::GpuId& id, HostDevice& host,
                                                           OnFailure on_failure) {
  if (GpuKernelImage() == nullptr) return InvalidError("this emad was built without nvcc");
  EMA_ASSIGN_OR_RETURN(const cuda::Gpu gpu, cuda::Gpu::Open(id.ordinal));
  EMA_ASSIGN_OR_RETURN(void* module, gpu.LoadModule(GpuKernelImage(), GpuKernelCudaRelease()));
  Kernels kernels{};
  EMA_ASSIGN_OR_RETURN(kernels.scan, gpu.FindKernel(module, gpu_kernel::kScanKernel));
  EMA_ASSIGN_OR_RETURN(kernels.blend_float, gpu.FindKernel(module, gpu_kernel::kBlendFloatKernel));
  EMA_ASSIGN_OR_RETURN(kernels.blend_double,
                       gpu.FindKernel(module, gpu_kernel::kBlendDoubleKernel));
  EMA_ASSIGN_OR_RETURN(kernels.convert, gpu.FindKernel(module, gpu_kernel::kConvertKernel));
  constexpr int64_t kOwnBytes = 2 * (Launcher::kScratchBytes + cuda::kBlockBytes);
  EMA_ASSIGN_OR_RETURN(const int64_t free, gpu.FreeBytes());
  if (free < kOwnBytes) {
    return absl::ResourceExhaustedError(absl::StrCat("the daemon itself needs ", kOwnBytes,
                                                     " bytes there, and ", free, " are free"));
  }
  EMA_ASSIGN_OR_RETURN(Launcher updates, Launcher::Create(gpu));
  EMA_ASSIGN_OR_RETURN(Launcher copies, Launcher::Create(gpu));
  return std::unique_ptr<GpuDevice>(new GpuDevice(id, gpu, host, std::move(on_failure), kernels,
                                                  std::move(updates), std::move(copies)));
}

GpuDevice::GpuDevice(cuda::GpuId id, const cuda::Gpu& gpu, HostDevice& host, OnFailure on_failure,
                     const Kernels& kernels, Launcher updates, Launcher copies)
    : id_(std::move(id)),
      gpu_(gpu),
      host_(host),
      on_failure_(std::move(on_failure)),
      kernels_(kernels),
      updates_(std::move(updates)),
      copies_(std::move(copies)) {}

std::string GpuDevice::name() const { return id_.name(); }

absl::Status GpuDevice::CheckUsable() const {
  const MutexLock lock(mutex_);
  return failure_;
}

absl::Status GpuDevice::Fail(const absl::Status& cause) const {
  const MutexLock lock(mutex_);
  if (failure_.ok()) {
    failure_ = absl::UnavailableError(absl::StrCat(
        name(),
        " has failed, so the daemon exits and its averages there fall back to their checkpoints: ",
        cause.message()));
    on_failure_(failure_);
  }
  return failure_;
}

// An error that is sticky comes back from every call, also from one that does nothing.
absl::Status GpuDevice::Diagnose(const absl::Status& status) const {
  if (status.ok()) return status;
  const absl::StatusOr<cuda::Handle> event = gpu_.NewEvent();
  const absl::Status health = event.ok() ? gpu_.Finish(nullptr, *event) : event.status();
  return absl::IsInternal(health) ? Fail(health) : status;
}

absl::Status GpuDevice::CheckRoom(int64_t bytes) const { return CheckRoom(bytes, 0); }

absl::Status GpuDevice::CheckRoom(int64_t bytes, int64_t reusable) const {
  EMA_RETURN_IF_ERROR(CheckUsable());
  const absl::StatusOr<int64_t> free = gpu_.FreeBytes();
  if (!free.ok() || bytes <= *free + reusable) return Diagnose(free.status());
  return absl::ResourceExhaustedError(
      absl::StrCat("the shadow needs ", bytes, " bytes on ", name(), ", and ", *free + reusable,
                   " are free; shadow_device=\"cpu\" keeps it on the host"));
}

absl::StatusOr<std::unique_ptr<Buffer>> GpuDevice::Allocate(int64_t bytes) {
  EMA_RETURN_IF_ERROR(CheckRoom(bytes));
  // LibTorch cannot serve if it is a CPU build, or one for a newer driver than this.
  cuda::Memory memory = gpu_.uses_system_driver() ? LibTorchGpuTensor(id_.ordinal, bytes) : nullptr;
  if (!memory) {
    absl::StatusOr<cuda::Memory> plain = gpu_.Allocate(bytes);
    if (!plain.ok()) return Diagnose(WithContext(plain.status(), name()));
    memory = *std::move(plain);
  }
  return std::make_unique<GpuBuffer>(std::move(memory), bytes);
}

absl::StatusOr<BlendResult> GpuDevice::Blend(std::span<const BlendInput> inputs,
                                             std::span<const BlendTrack> tracks, Dtype shadow,
                                             const std::function<void()>& progress) {
  WorkTable table;
  std::vector<BlendInput> on_host;
  std::vector<size_t> host_positions;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].on_gpu) {
      table.AddBlend(inputs[i], shadow, i);
    } else {
      on_host.push_back(inputs[i]);
      host_positions.push_back(i);
    }
  }
  BlendResult result{.squared_distance = std::vector<double>(tracks.size())};
  EMA_ASSIGN_OR_RETURN(const BlendResult checked, host_.Blend(on_host, {}, shadow, progress));
  if (checked.non_finite) {
    result.non_finite = host_positions[*checked.non_finite];
    return result;
  }

  std::vector<gpu_kernel::Track> in_place;
  in_place.reserve(tracks.size());
  for (const BlendTrack& track : tracks) in_place.push_back({track.to, track.rate});
  const auto add_distances = [&](const Launcher::Outcome& outcome) {
    for (size_t i = 0; i < tracks.size(); ++i) {
      const double kept = 1 - tracks[i].rate;
      if (kept != 0) result.squared_distance[i] += outcome.sums[i] * kept * kept;
    }
    if (progress) progress();
  };
  void* blend = shadow == Dtype::kFloat32 ? kernels_.blend_float : kernels_.blend_double;

  const MutexLock lock(updating_);
  EMA_RETURN_IF_ERROR(CheckUsable());
  const absl::StatusOr<Launcher::Outcome> outcome =
      updates_.Run({kernels_.scan, blend}, table, in_place);
  if (absl::IsResourceExhausted(outcome.status())) return outcome.status();
  if (!outcome.ok()) return Fail(outcome.status());
  result.non_finite = outcome->fault;
  if (result.non_finite) return result;
  add_distances(*outcome);

  const absl::Status fed = BlendFromHost(updates_, blend, on_host, in_place, shadow, add_distances);
  if (!fed.ok()) return Fail(fed);  // The update may be half made.
  return result;
}

absl::StatusOr<std::optional<size_t>> GpuDevice::CopyOut(std::span<const Conversion> copies) {
  const MutexLock lock(copying_);
  EMA_RETURN_IF_ERROR(CheckUsable());
  absl::StatusOr<std::optional<size_t>> overflow = CopyToHost(copies_, kernels_.convert, copies);
  EMA_RETURN_IF_ERROR(Diagnose(overflow.status()));
  return overflow;
}

absl::Status GpuDevice::CopyIn(const Buffer& to, const std::byte* host) {
  const MutexLock lock(copying_);
  EMA_RETURN_IF_ERROR(CheckUsable());
  EMA_RETURN_IF_ERROR(Diagnose(copies_.ToGpu(to.data(), host, to.size())));
  return Diagnose(copies_.Wait());
}

absl::StatusOr<cuda::Memory> GpuDevice::Import(const cuda::IpcHandle& handle, uint64_t bytes) {
  EMA_RETURN_IF_ERROR(CheckUsable());
  absl::StatusOr<cuda::Memory> memory = gpu_.Import(handle);
  const absl::StatusOr<cuda::Range> range =
      memory.ok() ? gpu_.AllocationOf(memory->get()) : memory.status();
  if (!range.ok()) return Diagnose(InvalidError(range.status().message()));
  const int64_t held = range->size - (memory->get() - range->data);
  if (bytes > static_cast<uint64_t>(held)) {
    return InvalidError("the GPU allocation is short: it holds ", held, " bytes, not ", bytes);
  }
  return memory;
}

}  // namespace ema
