// The daemon's copy of a trainer's last weights, which deltas are applied to.

#ifndef EMA_SERVER_CORE_INTAKE_DELTA_BASE_H_
#define EMA_SERVER_CORE_INTAKE_DELTA_BASE_H_

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "common/os/memfd.h"
#include "common/protocol/delta.h"
#include "common/tensor/addition.h"
#include "server/core/shadow/update.h"

namespace ema {

// Flat weights on the host, wherever the shadow is. For one thread.
class DeltaBase {
 public:
  // Zeros, for the tensors that `layout` pushes. As a push's own memory, it may pass the budget.
  static absl::StatusOr<std::unique_ptr<DeltaBase>> Create(HostDevice& host,
                                                           std::shared_ptr<const Layout> layout);

  // Whether `layout` pushes the same tensors.
  bool Fits(const Layout& layout) const { return layout.pushed == layout_->pushed; }

  // Takes the weights of the registration from a version that fits and has not moved since. A
  // narrower shadow has rounded them, which the next checksum shows.
  absl::Status TakeFirstWeights(const Placement& placement, const Version& version);

  // Takes any input, and on an error has changed nothing.
  absl::Status Change(std::span<const Patch> patches,
                      std::span<const std::pair<int64_t, Addition>> additions);

  std::span<const std::byte> flat() const { return {memory_.data(), static_cast<size_t>(bytes_)}; }
  std::vector<WeightsPart> Parts() const;

  // Whose weights it holds. Change empties it, and the caller sets it after the last checksum.
  std::optional<int64_t> step;

 private:
  explicit DeltaBase(std::shared_ptr<const Layout> layout);

  std::shared_ptr<const Layout> layout_;
  std::vector<int64_t> offsets_;  // For each tensor of the manifest.
  int64_t bytes_ = 0;
  Mapping memory_;
  Claim charge_;
};

}  // namespace ema

#endif  // EMA_SERVER_CORE_INTAKE_DELTA_BASE_H_
