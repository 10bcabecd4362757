#include "server/compute/devices.h"

#include <utility>

#include "common/base/status.h"

namespace ema {

Devices::Devices(std::string fallback, int threads, GpuDevice::OnFailure on_failure,
                 int64_t budget_bytes)
    : fallback_(std::move(fallback)),
      on_failure_(std::move(on_failure)),
      host_(threads, budget_bytes) {}

absl::StatusOr<GpuDevice*> Devices::FindGpu(const std::string& name) {
  const std::string& wanted = name.empty() ? fallback_ : name;
  if (wanted == host_.name()) return nullptr;
  EMA_ASSIGN_OR_RETURN(const cuda::GpuId id, cuda::FindGpu(wanted));
  const MutexLock lock(mutex_);
  std::unique_ptr<GpuDevice>& gpu = gpus_[id.ordinal];
  if (!gpu) {
    EMA_ASSIGN_OR_RETURN(gpu, GpuDevice::Open(id, host_, on_failure_));
  }
  return gpu.get();
}

std::string Devices::CanonicalName(const std::string& name) {
  const absl::StatusOr<cuda::GpuId> id = cuda::FindGpu(name);
  return id.ok() ? id->name() : name;
}

}  // namespace ema
