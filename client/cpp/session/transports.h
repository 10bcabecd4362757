// Finds out, by trying, how a tracker's weights can reach its daemon.

#ifndef EMA_CLIENT_CPP_SESSION_TRANSPORTS_H_
#define EMA_CLIENT_CPP_SESSION_TRANSPORTS_H_

#include <atomic>
#include <memory>
#include <set>
#include <string>

#include "absl/status/statusor.h"
#include "client/cpp/capture/capture_plan.h"
#include "client/cpp/connection/local_link.h"

namespace ema {

// `options.shadow_device` as the daemon must be told it: a GPU of this process goes by its UUID.
absl::StatusOr<std::string> NameShadowDevice(const TrackerOptions& options,
                                             const TrackedModel& model);

// The methods that use the link are for one thread at a time.
class Transports {
 public:
  // An error if `options` asks for a transport that does not work. `shadow_device` is as
  // NameShadowDevice gives it. `channel` outlives the result.
  static absl::StatusOr<std::unique_ptr<Transports>> Probe(const Channel& channel, Transport wanted,
                                                           const std::string& shadow_device,
                                                           const std::set<int>& gpus,
                                                           const Patience& patience,
                                                           const Notify& notify);

  // Null where there is no fd socket.
  LocalLink* link() const { return link_.get(); }
  // Takes a link to the daemon's successor, which is trusted to reach what the daemon did.
  void Relink(std::unique_ptr<LocalLink> link) { link_ = std::move(link); }
  Reach reach() const;
  bool shares_memory() const { return shares_memory_.ok(); }

  // Call it after the registration, with the UUID of the shadow's GPU, if it is on one.
  void SetShadowGpu(std::string uuid) { shadow_gpu_ = std::move(uuid); }
  const std::string& shadow_gpu() const { return shadow_gpu_; }

  // Whether ProbeGpus has anything to do for weights on these GPUs.
  bool NeedsProbe(const std::set<int>& gpus) const;
  absl::Status ProbeGpus(const std::set<int>& gpus, const Patience& patience, const Notify& notify);

  // After the daemon has refused memory that its probe promised. Any thread may call it.
  void GiveUpOnGpus() { gave_up_ = true; }

 private:
  explicit Transports(Transport wanted) : wanted_(wanted) {}

  const Transport wanted_;
  std::unique_ptr<LocalLink> link_;
  absl::Status shares_memory_;
  std::string shadow_gpu_;
  std::set<int> probed_;
  std::set<int> reached_;
  std::atomic<bool> gave_up_ = false;
};

}  // namespace ema

#endif  // EMA_CLIENT_CPP_SESSION_TRANSPORTS_H_
