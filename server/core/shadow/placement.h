// Where a shadow lives and how it is updated, which are two separate choices.

#ifndef EMA_SERVER_CORE_SHADOW_PLACEMENT_H_
#define EMA_SERVER_CORE_SHADOW_PLACEMENT_H_

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "server/compute/devices.h"
#include "server/core/shadow/version.h"

namespace ema {

enum class UpdateMode : uint8_t {
  // Readers map the buffers, which then never change. An update goes into spare buffers that take
  // the tracks' place, or, if its trainer allows that, slides over those that nobody holds.
  kShared,
  kInPlace,  // Always over the tracks. That cannot be undone, and readers take turns with it.
  kNever,    // The run is shelved. Its buffers are a checkpoint's files, or it has none.
};

// The tracks are on the GPU, if there is one. Tensors that are stored once, all that readers get,
// and every version while it is being built are on the host in any case.
struct Placement {
  // Makes the choices. `device` and the errors are as for Devices::FindGpu.
  static absl::StatusOr<Placement> On(Devices& devices, const std::string& device,
                                      bool slides = false);

  static Placement Shelved(HostDevice& host) { return {&host, nullptr, UpdateMode::kNever}; }

  Device& device() const { return gpu != nullptr ? static_cast<Device&>(*gpu) : *host; }
  // That the first trainer cannot do without.
  int buffers_per_track() const { return mode == UpdateMode::kShared && !slides ? 2 : 1; }
  // Whether a trainer can keep a version, by having its buffers open.
  bool shares_versions() const { return gpu == nullptr && mode == UpdateMode::kShared; }

  // Takes a version from the host to the device. If it has one track, that fills all `tracks`. The
  // buffers of `recycled`, of the right size and number, are written over instead of allocating.
  absl::StatusOr<Version> MoveIn(Version built, size_t tracks,
                                 std::optional<Version> recycled = std::nullopt) const;
  // Copies the tracks of `from`, which are at rest, to a version on the host with the same layout.
  absl::Status CopyOut(const Version& from, Version& to) const;

  // Gives a version that was just built its spare buffers now.
  absl::Status PrepareSpares(const Version& version) const;

  HostDevice* host;
  GpuDevice* gpu = nullptr;
  UpdateMode mode = UpdateMode::kShared;
  bool slides = false;  // Whether the first trainer allows it.
};

}  // namespace ema

#endif  // EMA_SERVER_CORE_SHADOW_PLACEMENT_H_
