// The host and the GPUs that the daemon has opened.

#ifndef EMA_SERVER_COMPUTE_DEVICES_H_
#define EMA_SERVER_COMPUTE_DEVICES_H_

#include <map>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "common/base/mutex.h"
#include "server/compute/cuda/gpu_device.h"
#include "server/compute/host_device.h"

namespace ema {

// A GPU is opened when it is first named, and stays open. Thread-safe.
class Devices {
 public:
  // `fallback` is what an empty name means. See GpuDevice for `on_failure`.
  Devices(std::string fallback, int threads, GpuDevice::OnFailure on_failure,
          int64_t budget_bytes = MemoryBudget::kUnlimited);

  HostDevice& host() { return host_; }
  MemoryBudget& budget() { return host_.budget(); }

  // `name` is "cpu", "cuda", "cuda:N" or a GPU's UUID. Null for the host. An error says only why it
  // is not to be had.
  absl::StatusOr<GpuDevice*> FindGpu(const std::string& name);

  // As the device calls itself, without opening it. A name that is not found stays as it is.
  static std::string CanonicalName(const std::string& name);

 private:
  const std::string fallback_;
  const GpuDevice::OnFailure on_failure_;
  HostDevice host_;
  Mutex mutex_;
  std::map<int, std::unique_ptr<GpuDevice>> gpus_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ema

#endif  // EMA_SERVER_COMPUTE_DEVICES_H_
