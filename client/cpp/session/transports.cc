#include "client/cpp/session/transports.h"

#include <algorithm>
#include <utility>

#include "common/base/status.h"
#include "common/base/typed.h"
#include "common/cuda/shadow_device.h"
#include "common/protocol/address.h"

namespace ema {
namespace {

constexpr const char* kIpcAdvice =
    "CUDA IPC needs the shadow on the weights' GPU or on a peer of it, with both visible to the "
    "daemon; containers need `pid: host`; it does not cross MIG instances";
constexpr const char* kShmAdvice =
    "for shm and cuda-ipc, run the daemon on this machine at a unix: address, and share its "
    "socket's folder";

// The daemon is away or refuses us, or the user has interrupted: no fault of a transport.
bool IsNoAnswer(const absl::Status& probe) {
  return absl::IsUnavailable(probe) || absl::IsCancelled(probe) || absl::IsUnauthenticated(probe);
}

}  // namespace

absl::StatusOr<std::string> NameShadowDevice(const TrackerOptions& options,
                                             const TrackedModel& model) {
  std::string name = TypedDevice(options.shadow_device);
  if (name == "cuda" && !model.gpus().empty()) absl::StrAppend(&name, ":", *model.gpus().begin());
  // The default daemon is on this machine, and its first GPU may be none of this job's.
  if (name == "cuda") {
    EMA_ASSIGN_OR_RETURN(const Address address, ResolveAddress(options.client.address));
    if (address.is_default) name = "cuda:0";
  }
  if (!name.starts_with("cuda:")) return name;
  const absl::StatusOr<cuda::GpuId> gpu = cuda::FindGpu(name);
  if (gpu.ok()) return gpu->uuid;
  return NoShadowDevice(name, "this process", gpu.status(), model.manifest(), options.shadow_dtype,
                        options.tracks.size());
}

absl::StatusOr<std::unique_ptr<Transports>> Transports::Probe(
    const Channel& channel, Transport wanted, const std::string& shadow_device,
    const std::set<int>& gpus, const Patience& patience, const Notify& notify) {
  std::unique_ptr<Transports> self(new Transports(wanted));
  absl::StatusOr<std::unique_ptr<LocalLink>> link = LocalLink::Connect(channel, patience);
  absl::Status& probe = self->shares_memory_;
  probe = link.status();
  if (link.ok()) {
    self->link_ = *std::move(link);
    probe = wanted == Transport::kStream || wanted == Transport::kDelta
                ? InvalidError("it is not wanted")
                : self->link_->Probe(patience);
  }
  if (IsNoAnswer(probe)) return probe;
  if (wanted == Transport::kShm && !probe.ok()) {
    return InvalidError("transport shm does not work: ", probe.message(), "; ", kShmAdvice);
  }
  if (wanted == Transport::kAuto) {
    notify(Notice::Kind::kInfo,
           probe.ok() ? "transport shm: the daemon read back what was written to shared memory"
                      : absl::StrCat("transport stream: ", probe.message(), "; ", kShmAdvice));
  }
  if (wanted != Transport::kCudaIpc) return self;

  // Before the registration, so that a refusal leaves nothing behind.
  constexpr const char* kRefusal = "transport cuda-ipc does not work: ";
  if (gpus.empty()) return InvalidError(kRefusal, "none of the weights is on a GPU");
  absl::Status ipc = probe;
  for (const int gpu : gpus) {
    if (ipc.ok()) ipc = self->link_->ProbeGpu(gpu, shadow_device, patience);
  }
  if (ipc.ok()) return self;
  if (IsNoAnswer(ipc)) return ipc;
  if (!probe.ok()) return InvalidError(kRefusal, ipc.message(), "; ", kShmAdvice);
  return InvalidError(kRefusal, ipc.message(), "; ",
                      absl::IsNotFound(ipc) ? "name a GPU in shadow_device" : kIpcAdvice);
}

Reach Transports::reach() const {
  return {shares_memory() || wanted_ == Transport::kDelta, gave_up_ ? std::set<int>() : reached_};
}

bool Transports::NeedsProbe(const std::set<int>& gpus) const {
  return !shadow_gpu_.empty() && (wanted_ == Transport::kAuto || wanted_ == Transport::kCudaIpc) &&
         !std::includes(probed_.begin(), probed_.end(), gpus.begin(), gpus.end());
}

absl::Status Transports::ProbeGpus(const std::set<int>& gpus, const Patience& patience,
                                   const Notify& notify) {
  for (const int gpu : gpus) {
    if (!NeedsProbe({gpu})) continue;
    absl::Status probe =
        shares_memory() ? link_->ProbeGpu(gpu, shadow_gpu_, patience) : shares_memory_;
    if (IsNoAnswer(probe)) return probe;
    probed_.insert(gpu);
    if (probe.ok()) {
      reached_.insert(gpu);
      notify(
          Notice::Kind::kInfo,
          absl::StrCat("transport cuda-ipc: the daemon read back what was written to cuda:", gpu));
    } else {
      notify(Notice::Kind::kSlowPath,
             absl::StrCat("transport ", shares_memory() ? "shm" : "stream",
                          " instead of cuda-ipc for cuda:", gpu, ": ", probe.message(), "; ",
                          shares_memory() ? kIpcAdvice : kShmAdvice));
    }
  }
  return absl::OkStatus();
}

}  // namespace ema
