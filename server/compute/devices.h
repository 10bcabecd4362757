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

// Where a model lives. Its tracks are on the GPU, if there is one. Tensors that are stored once,
// and all that readers get, are on the host in any case.
struct Placement {
  Device& shadow() const { return gpu != nullptr ? static_cast<Device&>(*gpu) : *host; }

  // Whether an update writes over the tracks, instead of into spare buffers.
  bool in_place() const { return gpu != nullptr; }

  HostDevice* host;
  GpuDevice* gpu = nullptr;
};

// A GPU is opened when it is first named, and stays open. Thread-safe.
class Devices {
 public:
  // `fallback` is what an empty name means. See GpuDevice for `on_failure`.
  Devices(std::string fallback, int threads, GpuDevice::OnFailure on_failure,
          int64_t budget_bytes = MemoryBudget::kUnlimited);

  MemoryBudget& budget() { return host_.budget(); }

  // `name` is "cpu", "cuda", "cuda:N" or a GPU's UUID. An error says only why it is not to be had.
  absl::StatusOr<Placement> Find(const std::string& name);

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
