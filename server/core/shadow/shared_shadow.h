#ifndef EMA_SERVER_CORE_SHADOW_SHARED_SHADOW_H_
#define EMA_SERVER_CORE_SHADOW_SHARED_SHADOW_H_

#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "server/core/shadow/shadow.h"

namespace ema {

// A reader shares a version's buffers. No update writes over those, and the reader provides the
// buffers that take their place.
class SharedShadow final : public Shadow {
 public:
  SharedShadow(const Placement& placement, Version first) : Shadow(placement, std::move(first)) {}

  absl::StatusOr<ServedSnapshot> Snapshot(Look look, const SnapshotFilter& filter) override;
  absl::StatusOr<Version> Pin(Look look, Pinner pinner) override;
  absl::StatusOr<Claim> RoomToPin() override;

 private:
  Room RoomFor(Pinner pinner) const;
  // Pins it in a turn. Nothing if `needs_replacements` and the pool lacks one.
  std::optional<Version> TryPin(Look look, Holder holder, bool needs_replacements,
                                std::vector<std::shared_ptr<Buffer>>& replacements);
  // The replacements are allocated and touched first, so that no update has to.
  absl::StatusOr<Version> PinWithReplacements(Look look, Holder holder, const Room& room);
  absl::StatusOr<Version> PinForSnapshot(Look look, const SnapshotFilter& filter);

  // Nothing if a change of rules has moved the tensors meanwhile.
  absl::StatusOr<std::optional<ServedSnapshot>> Copy(Look look, const SnapshotFilter& filter);
  // A little in each turn. Nothing if an update has come before the end.
  absl::StatusOr<std::optional<ServedSnapshot>> CopyBetweenUpdates(Look look, const Layout& layout,
                                                                   PendingSnapshot& pending);

  Mutex replacing_;  // So that the readers of one step provide one replacement. Before the gate.
};

}  // namespace ema

#endif  // EMA_SERVER_CORE_SHADOW_SHARED_SHADOW_H_
