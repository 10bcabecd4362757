// Keeps the archives of post-hoc models in the background, and makes averages from them.

#ifndef EMA_SERVER_STORAGE_ARCHIVE_ARCHIVER_H_
#define EMA_SERVER_STORAGE_ARCHIVE_ARCHIVER_H_

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "common/base/mutex.h"
#include "server/core/model/registry.h"
#include "server/storage/archive/synthesis.h"

namespace ema {

// Thread-safe. A push never waits for the disk: if that falls too far behind, entries are missed.
class Archiver {
 public:
  // Both outlive it.
  Archiver(Registry& registry, StateFolder& state);
  // Writes what is waiting.
  ~Archiver();

  // Reads what the name has on the disk, for the stats.
  void Load(const std::string& name);

  // Call it after each push that was applied, before the answer. Returns warnings for the trainer.
  std::vector<std::string> AfterPush(const std::string& name, Model& model);

  // Returns once the name's entries that were due have been written, or have failed.
  void Flush(const std::string& name);

  // `present` has its version if the request is for the present. A damaged entry is set aside, and
  // the rest are used.
  absl::StatusOr<Synthesized> Synthesize(const SavedRun& present, const SynthesisRequest& request,
                                         HostDevice& host, MixProgress progress);

  // For a model that has left the registry. Drops what is waiting, and lets `erase` remove the
  // folder while nothing is written to it.
  void Erase(const std::string& name, absl::FunctionRef<void()> erase);

  // For a model that has left the registry. Drops what it knows of the name, unless that is in use.
  void Forget(const std::string& name);

  // Finds the entries that somebody has removed from the disk, and counts them as missed.
  void Audit();

  // Fills in the fields about the archive.
  void Describe(const Model& model, ModelStats& stats) const;

 private:
  struct Slot;
  struct Job {
    std::shared_ptr<Slot> slot;
    int64_t erasures = 0;  // Of the slot, when the job was made.
    Lineage lineage;
    std::optional<int64_t> rewind_to;
    std::optional<SavedRun> run;
    HostDevice* host = nullptr;
  };

  std::shared_ptr<Slot> SlotOf(const std::string& name);
  bool HasRoom(const Slot& slot) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void NoteMissed(Slot& slot, int64_t step, absl::string_view reason);
  // These four need the slot's `disk`.
  absl::Status LoadFolder(Slot& slot);
  void Publish(Slot& slot);
  void Do(const Job& job);
  void ForgetRemoved(Slot& slot);
  void Run();

  Registry& registry_;
  StateFolder& state_;
  mutable Mutex mutex_;
  CondVar changed_;
  std::map<std::string, std::shared_ptr<Slot>> slots_ ABSL_GUARDED_BY(mutex_);
  std::deque<Job> jobs_ ABSL_GUARDED_BY(mutex_);
  int64_t waiting_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace ema

#endif  // EMA_SERVER_STORAGE_ARCHIVE_ARCHIVER_H_
