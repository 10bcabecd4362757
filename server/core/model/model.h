// One registered model: its newest version, its trainer, and its counters.

#ifndef EMA_SERVER_CORE_MODEL_MODEL_H_
#define EMA_SERVER_CORE_MODEL_MODEL_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "common/base/mutex.h"
#include "common/base/stopwatch.h"
#include "common/protocol/stats.h"
#include "server/core/intake/mirror.h"
#include "server/core/intake/upload.h"
#include "server/core/pins/reservation.h"
#include "server/core/pins/saved_run.h"
#include "server/core/pins/snapshot.h"
#include "server/core/run/trainer_order.h"
#include "server/core/shadow/shadow_gate.h"
#include "server/core/shadow/update.h"

namespace ema {

// As ema.v1.RegisterResponse.
struct Registered {
  std::string run_id;
  uint64_t tracker_id = 0;
  bool resumed = false;
  int64_t step = 0;
  int64_t samples = 0;
  std::vector<Rule> rules;
  std::string device;
  std::string gpu_uuid;
  std::vector<std::string> warnings;
  int64_t since = 0;
  std::string lineage;
};

// The numbers are those of ema.v1.PushOutcome.
enum class PushOutcome : uint8_t {
  kApplied = 1,
  kRepeated,
  kNotDue,
  kRejected,
  kRevoked,
  kNeedsWeights
};

struct PushResult {
  PushOutcome outcome;
  std::vector<std::string> warnings;
};

// How a push's weights came, for the stats.
struct Delivery {
  const char* transport = "stream";
  bool lent = false;
  int64_t bytes = 0;
};

// What the pushes since the last look have left for the model's archive to do.
struct ArchiveDuty {
  std::optional<int64_t> rewind_to;  // A new trainer has gone on from this step.
  bool entry = false;
};

// Thread-safe. Its lock covers bookkeeping alone: weights are blended and snapshots are read
// outside it, from versions that do not change. Tracks that are updated in place are the exception,
// and there the trainer and readers take turns.
class Model {
 public:
  // `on_change` is called, with no lock held, after the step or the run's state has changed.
  // `order` outlives it.
  Model(const Placement& placement, const Registration& registration, Version first,
        TrainerOrder& order, std::function<void()> on_change);

  // What the model's present trainer needs to know.
  Registered Welcome(bool resumed);

  // Makes the sender of `registration` the trainer, if its tensors and tracks are the model's.
  // NOT_FOUND if the model has been deleted.
  absl::StatusOr<Registered> Resume(const Registration& registration);

  // Gives the run back to the trainer of `registration.recovery`, at the version that is here.
  absl::StatusOr<Registered> Rejoin(const Registration& registration);

  // PERMISSION_DENIED if a trainer has got the model after that of `run` did.
  absl::Status CheckNotTakenFrom(const RunIdentity& run) const;

  const Placement& placement() const { return placement_; }
  const Lineage& lineage() const { return lineage_; }
  bool IsArchived() const;
  RunIdentity identity() const;
  std::shared_ptr<const Version> version() const;

  // For a run that was going on when its daemon ended. It counts as crashed, so that any trainer
  // can take it. But readers are told that only once its own trainer has had time to come back.
  void AwaitTrainer();

  // Whether it came from a file. Such a model is not resumed itself: its Successor is.
  bool imported() const { return imported_; }

  // For an imported model: one with the same average, and the tensors and shadow of `trainer`.
  absl::StatusOr<std::shared_ptr<Model>> Successor(const Placement& placement,
                                                   const Registration& trainer) const;

  // An error unless `import` may take its place, which loses nothing but that track's values.
  absl::Status CheckReplaceableBy(const Registration& import) const;

  // An update to fill and pass to FinishPush, or the outcome of a push that needs no weights.
  absl::StatusOr<std::variant<Update, PushOutcome>> BeginPush(const PushSpec& push);

  // Publishes `update` if its weights were finite and `commit` agrees. `commit` is called last,
  // under the lock, and only when nothing else stands in the way.
  absl::StatusOr<PushResult> FinishPush(const Update& update, Delivery delivery,
                                        absl::FunctionRef<bool()> commit);

  // Instead of Apply and FinishPush, for an update that is in place. That cannot be undone, so
  // `commit` is called before the weights are read.
  absl::StatusOr<PushResult> ApplyInPlace(Update& update, std::span<const WeightsPart> parts,
                                          Delivery delivery, absl::FunctionRef<bool()> commit,
                                          const std::function<void()>& progress = nullptr);

  // The weights that the last delta left, if any. A push takes them, and gives them back.
  std::unique_ptr<Mirror> TakeMirror();
  void KeepMirror(std::unique_ptr<Mirror> mirror);

  // Counts a step that was applied in place, and that its trainer then did not vouch for.
  void NoteDisturbed();

  absl::Status Finish(uint64_t tracker_id, bool failed, double wait_seconds, double stall_seconds);

  // If the trainer was behind this connection, the run has crashed. Returns whether it was.
  bool Disconnect(uint64_t connection_id);

  // From now on pushes fail with `reason`.
  void Retire(absl::Status reason);

  // Retires it if it is transient and its run is over. Returns whether that is so.
  bool RetireIfSpent(absl::Status reason);

  int64_t BytesOn(const GpuDevice& gpu) const;

  // If it has just such tracks on `gpu`, it retires and gives them up for its successor to write
  // over. Snapshots then fail with ABORTED.
  std::optional<Version> HandOver(const GpuDevice& gpu, int64_t track_bytes, size_t tracks,
                                  absl::Status reason);

  // Whether a trainer other than `tracker_id` is at work.
  bool IsRunByOther(uint64_t tracker_id) const;

  // An empty `track` means the first.
  absl::StatusOr<HeldSnapshot> Snapshot(const std::string& track, const SnapshotFilter& filter);
  absl::StatusOr<RunStatus> Status(const std::string& track) const;
  ModelStats Stats() const;

  RunMark Mark() const;
  // Without the version.
  SavedRun Describe() const;
  // It holds the version as a reader does, unless `at_rest` says that no push can come. Tracks on a
  // GPU are copied out, all at one step. ABORTED if the model is being replaced.
  absl::StatusOr<SavedRun> Capture(bool at_rest);

  // As ema.v1.ReserveRequest. The claim ends with the result.
  absl::StatusOr<std::shared_ptr<Reservation>> Reserve(std::optional<int64_t> step);

  // Call it after each push. Returns whether a reservation was due.
  bool PinReserved();

  ArchiveDuty TakeArchiveDuty();

  // See BufferPool::Tend.
  bool Tend();

 private:
  bool IsTakenFrom(const RunIdentity& run) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  RunMark MarkLocked() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Without the manifest, and with the version as it lies.
  SavedRun TakeRun() const;
  absl::Status CheckTrainer(uint64_t tracker_id) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status CheckResumable(const Registration& registration) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // An error if `update` no longer fits the model, and otherwise whether it only repeats a step.
  absl::StatusOr<bool> CheckFits(const Update& update) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Answers a push whose weights have been read, and publishes it if they and `commit` allow.
  PushResult Conclude(const Update& update, Delivery delivery, absl::FunctionRef<bool()> commit)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  RunState StateForReaders() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void SetState(RunState state) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Acknowledge(const PushSpec& push) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Publish(const Update& update, std::vector<std::string>& warnings)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void CheckPrecision(size_t track, double log_decay, std::vector<std::string>& warnings)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Placement placement_;
  TrainerOrder& order_;
  const std::function<void()> on_change_;
  const bool imported_;
  Lineage lineage_;  // Set by the constructor alone.

  ShadowGate gate_;  // Taken before `mutex_`.
  mutable Mutex mutex_;
  std::shared_ptr<const Version> version_ ABSL_GUARDED_BY(mutex_);
  std::vector<TrackSpec> tracks_ ABSL_GUARDED_BY(mutex_);
  std::vector<bool> warned_of_precision_ ABSL_GUARDED_BY(mutex_);
  ModelStats stats_ ABSL_GUARDED_BY(mutex_);
  std::unique_ptr<Mirror> mirror_ ABSL_GUARDED_BY(mutex_);
  int64_t mirror_bytes_ ABSL_GUARDED_BY(mutex_) = 0;  // Also while a push has it.
  std::vector<std::weak_ptr<Reservation>> reservations_ ABSL_GUARDED_BY(mutex_);  // Not pinned yet.
  std::vector<std::weak_ptr<const SavedRun>> pinned_ ABSL_GUARDED_BY(mutex_);
  ArchiveDuty archive_duty_ ABSL_GUARDED_BY(mutex_);
  absl::Status retired_ ABSL_GUARDED_BY(mutex_);
  bool handed_over_ ABSL_GUARDED_BY(mutex_) = false;
  uint64_t tracker_id_ ABSL_GUARDED_BY(mutex_);
  int64_t since_ ABSL_GUARDED_BY(mutex_);
  // Whether the trainer got the model from this daemon, and not from an earlier one.
  bool granted_here_ ABSL_GUARDED_BY(mutex_);
  std::optional<Stopwatch> awaited_ ABSL_GUARDED_BY(mutex_);
  // Whether the trainer has yet to show that its steps are the model's.
  bool awaits_first_update_ ABSL_GUARDED_BY(mutex_);
  uint64_t connection_id_ ABSL_GUARDED_BY(mutex_);
  bool transient_ ABSL_GUARDED_BY(mutex_);
  // The last step that was answered, whether or not it was applied, and the samples up to it.
  int64_t last_step_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t last_samples_ ABSL_GUARDED_BY(mutex_) = 0;
  bool last_step_is_trainers_ ABSL_GUARDED_BY(mutex_) = true;
};

}  // namespace ema

#endif  // EMA_SERVER_CORE_MODEL_MODEL_H_
