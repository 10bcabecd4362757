// The daemon's models, by name.

#ifndef EMA_SERVER_CORE_MODEL_REGISTRY_H_
#define EMA_SERVER_CORE_MODEL_REGISTRY_H_

#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/mutex.h"
#include "server/compute/chore.h"
#include "server/core/intake/upload.h"
#include "server/core/model/model.h"
#include "server/core/run/limits.h"

namespace ema {

using Models = std::map<std::string, std::shared_ptr<Model>>;

// A model that is shelved stays here with a hollow version, and only storage has its values.
// Thread-safe. It outlives the models that it hands out.
class Registry {
 public:
  // `devices` outlives it.
  explicit Registry(Devices& devices, const Limits& limits = {});

  Devices& devices() const { return devices_; }
  const Limits& limits() const { return limits_; }
  TrainerOrder& order() { return order_; }

  // Refuses one model too many for the limit or for the descriptors, which needs no manifest. Admit
  // and Install check the limit again.
  absl::Status CheckCount(const Registration& registration) const;

  // The first half of a registration, before any weights: it checks the request and the name.
  // Unless the model was resumed, upload a version to the placement and call Install.
  absl::StatusOr<std::variant<Registered, Placement>> Admit(const Registration& registration);
  absl::StatusOr<Registered> Install(const Registration& registration, const Placement& placement,
                                     Version first);

  absl::StatusOr<std::shared_ptr<Model>> Find(const std::string& name) const;
  // In the order of their names.
  Models All() const;
  // Those that are not shelved.
  Models Resident() const;
  // The model of this name and its shards, as far as there are any.
  Models Family(const std::string& name) const;

  absl::Status Delete(const std::string& name);
  // Deletes it only if it has this run, and that is over. Returns whether it did.
  bool DeleteIfOver(const std::string& name, const std::string& run_id);

  // A model that is not in the registry.
  std::shared_ptr<Model> Build(const Placement& placement, const Registration& registration,
                               Version first);
  // Puts `next` in the place of `model`, or with null leaves that empty. It refuses if the name has
  // another model by now, or `may`, which is called under the lock, says no.
  bool Exchange(
      const std::string& name, const std::shared_ptr<Model>& model, std::shared_ptr<Model> next,
      absl::FunctionRef<bool()> may = [] { return true; });

  // While the result lives, the name counts as having a live trainer, which is on its way back.
  Claim ExpectReturn(const std::string& name);

  // Keeps a transient model of this name, present or to come, until the connection ends.
  absl::Status Hold(const std::string& name, uint64_t connection_id);

  // Ends this connection's holds, marks its runs as crashed, and deletes what is then spent.
  void Disconnect(uint64_t connection_id);

  // For a daemon that is about to end its connections, which is no trainer's crash: from now on
  // Disconnect leaves the runs as they are. It counts as a change.
  void FreezeRuns();

  // Deletes the transient models whose run is over and that nobody holds. Call it after a run has
  // ended.
  void DeleteSpent();

  // A number that rises whenever a model comes, goes, takes a step or changes state.
  uint64_t changes() const;
  // One that rises only when a model goes.
  uint64_t departures() const;
  void WaitForChange(uint64_t seen, std::chrono::milliseconds time) const;
  // Raises it, for a change that the registry does not see by itself.
  void NoteChange();

  // Has the background thread look after the models' buffers, until nothing is left to do, and trim
  // the heap. Call it after a snapshot, a checkpoint and the end of a run.
  void RequestTending() { tending_.Request(); }

 private:
  absl::Status CheckNameIsFree(const Registration& registration) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Models ResidentLocked() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Models FamilyLocked(const std::string& name) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Those of the family that have another number of shards. A new model takes their place.
  Models Rivals(const std::string& name) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status CheckRoomForName(const Registration& registration) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Where the shadow will live, if it is to be had.
  absl::StatusOr<Placement> Place(const Registration& registration) const;
  // NOT_FOUND if there is no model to resume.
  absl::StatusOr<Registered> Resume(const Registration& registration);
  // A model that it replaces gives it its buffers, so that the GPU need not hold both.
  absl::StatusOr<std::optional<Version>> Inherit(const Registration& registration,
                                                 const Device& device, int64_t track_bytes);
  // For an imported model: one with the same average, and the tensors and shadow of `trainer`.
  absl::StatusOr<std::shared_ptr<Model>> Successor(Model& imported, const Registration& trainer);
  // For models that have left `models_`. The caller's copy frees their memory outside the lock.
  void Retire(const Models& gone, const absl::Status& reason);
  bool Tend(bool requested);

  Devices& devices_;
  const Limits limits_;
  TrainerOrder order_;
  mutable Mutex mutex_;
  mutable CondVar changed_;
  Models models_ ABSL_GUARDED_BY(mutex_);
  std::map<uint64_t, std::set<std::string>> holds_ ABSL_GUARDED_BY(mutex_);  // By connection.
  std::multiset<std::string> returning_ ABSL_GUARDED_BY(mutex_);
  uint64_t changes_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t departures_ ABSL_GUARDED_BY(mutex_) = 0;
  bool frozen_ ABSL_GUARDED_BY(mutex_) = false;
  // The next two are for the chore's thread.
  int trims_due_ = 0;
  Stopwatch since_trim_;
  Chore tending_;
};

}  // namespace ema

#endif  // EMA_SERVER_CORE_MODEL_REGISTRY_H_
