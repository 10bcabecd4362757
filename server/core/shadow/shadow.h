// The daemon's values of a model.

#ifndef EMA_SERVER_CORE_SHADOW_SHADOW_H_
#define EMA_SERVER_CORE_SHADOW_SHADOW_H_

#include <memory>
#include <optional>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "common/base/mutex.h"
#include "server/core/shadow/shadow_gate.h"
#include "server/core/shadow/snapshot.h"
#include "server/core/shadow/update.h"

namespace ema {

// The newest version, and the ways to read it while updates go on. Those differ with the update
// mode, and not with the device. Thread-safe.
class Shadow {
 public:
  // Returns the newest version, or some of its tracks, and notes whatever the caller needs to know
  // of the run at that instant. It may be called again. What is read is that of its last call.
  using Look = absl::FunctionRef<Version()>;

  // `first` is on the placement's device.
  static std::unique_ptr<Shadow> Create(const Placement& placement, Version first);
  virtual ~Shadow() = default;

  const Placement& placement() const { return placement_; }
  std::shared_ptr<const Version> version() const;

  // Fills in the fields about the values and their memory. `stats` has an entry for each track.
  void Describe(ModelStats& stats) const;

  // Makes the update's version the newest. The update keeps the old one, so this frees no memory.
  void Publish(const Update& update);

  // Waits for an update in place, or a copy out, to end. None begins while the result lives.
  ShadowGate::Turn TrainersTurn() { return {gate_, ShadowGate::Caller::kTrainer}; }

  // A run gives up its spare buffers when it ends, and needs room for them again to go on.
  void KeepSpares(bool keep) const { placement_.KeepSpares(*version(), keep); }
  absl::Status CheckRoomForSpares() const;

  // Of the first track that `look` gives. Both fail with ABORTED after HandOver.
  virtual absl::StatusOr<ServedSnapshot> Snapshot(Look look, const SnapshotFilter& filter) = 0;
  // A version on the host that never changes. It asks no budget.
  virtual absl::StatusOr<Version> Pin(Look look) = 0;
  // Takes from the budget the memory that pinning one track of `version` would.
  virtual absl::StatusOr<Claim> RoomToPin(const Version& version, size_t track) = 0;

  // If its tracks are as many and as large as a successor's, and nobody can have them open, gives
  // them up to be written over. It first calls `retire`, which sees to it that no update will come.
  virtual std::optional<Version> HandOver(size_t tracks, int64_t track_bytes,
                                          absl::FunctionRef<void()> retire) = 0;

 protected:
  Shadow(const Placement& placement, Version first)
      : placement_(placement), version_(std::make_shared<const Version>(std::move(first))) {}

  HostDevice& host() const { return *placement_.host; }
  ShadowGate::Turn ReadersTurn() { return {gate_, ShadowGate::Caller::kReader}; }

 private:
  const Placement placement_;
  ShadowGate gate_;  // Taken before any lock.
  mutable Mutex mutex_;
  std::shared_ptr<const Version> version_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ema

#endif  // EMA_SERVER_CORE_SHADOW_SHADOW_H_
