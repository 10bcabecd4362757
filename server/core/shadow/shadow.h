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

// Who pins a version, which decides what becomes of a lack of memory for its replacement.
enum class Pinner : uint8_t {
  kReader,    // It is refused.
  kPromised,  // It has had its room already, and may overdraw the budget.
  kTrainer,   // Where tracks slide, there is no replacement unless an update comes meanwhile.
  kDisk,      // Where tracks slide, updates wait for it. Elsewhere it may overdraw the budget.
};

// For a call that needs the values of a model, and finds it hollow.
absl::Status ShelvedMeanwhile();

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
  bool is_shelved() const { return placement_.mode == UpdateMode::kNever; }
  std::shared_ptr<const Version> version() const;

  // Fills in the fields about the values and their memory. `stats` has an entry for each track.
  void Describe(ModelStats& stats) const;

  // Makes the update's version the newest. The update keeps the old one, so this frees no memory.
  void Publish(const Update& update);

  // Waits for an update in place, or a copy out, to end. None begins while the result lives.
  ShadowGate::Turn TrainersTurn() { return {gate_, ShadowGate::Caller::kTrainer}; }

  // Whether its trainer lets the tracks slide. A run keeps spare buffers only if it does not, or
  // its last update took them all the same.
  void SetSlides(bool slides);
  // Whether such a trainer is at work, so that a version which is pinned may be in an update's way.
  bool IsSliding() const;
  // For a trainer that does not, which looks for each track at the start of its buffer: copies
  // those that have slid. Call it in the trainer's turn.
  absl::Status MoveToStart();
  // A run gives up its spare buffers when it ends, and needs room for them again to go on.
  void KeepSpares(bool keep);
  absl::Status CheckRoomForSpares() const;

  // Of the first track that `look` gives. Both fail with ABORTED after HandOver, or if it is
  // hollow.
  virtual absl::StatusOr<ServedSnapshot> Snapshot(Look look, const SnapshotFilter& filter) = 0;
  // A version on the host that never changes.
  virtual absl::StatusOr<Version> Pin(Look look, Pinner pinner) = 0;
  // Takes from the budget the memory that pinning all tracks would.
  virtual absl::StatusOr<Claim> RoomToPin() = 0;

  // If its tracks are as many and as large as a successor's, and nobody can have them open, gives
  // them up to be written over. It first calls `retire`, which sees to it that no update will come.
  virtual std::optional<Version> HandOver(size_t /*tracks*/, int64_t /*track_bytes*/,
                                          absl::FunctionRef<void()> /*retire*/) {
    return std::nullopt;
  }

 protected:
  Shadow(const Placement& placement, Version first)
      : placement_(placement), version_(std::make_shared<const Version>(std::move(first))) {}

  HostDevice& host() const { return *placement_.host; }
  ShadowGate::Turn ReadersTurn() { return {gate_, ShadowGate::Caller::kReader}; }
  bool has_moved() const;

 private:
  void SetReserve() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Placement placement_;
  ShadowGate gate_;  // Taken before any lock.
  mutable Mutex mutex_;
  std::shared_ptr<const Version> version_ ABSL_GUARDED_BY(mutex_);
  bool slides_ ABSL_GUARDED_BY(mutex_) = false;
  bool keeps_spares_ ABSL_GUARDED_BY(mutex_) = false;
  // Whether the last update could have been dropped. Nothing before the first.
  std::optional<bool> took_spares_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ema

#endif  // EMA_SERVER_CORE_SHADOW_SHADOW_H_
