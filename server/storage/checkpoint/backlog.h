// The steps that checkpoints must have exactly: pins each as it is pushed, and keeps it until the
// disk has time.

#ifndef EMA_SERVER_STORAGE_CHECKPOINT_BACKLOG_H_
#define EMA_SERVER_STORAGE_CHECKPOINT_BACKLOG_H_

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "server/core/model/registry.h"

namespace ema {

// Thread-safe. Nothing here waits for the disk, and a step that is yet to come takes no memory.
//
// If the disk falls behind, it skips the multiples that are least round. So daemons that know
// nothing of each other all keep every second multiple, or every fourth, as the slowest can.
class Backlog {
 public:
  // `registry` outlives it. It takes the multiples of `steps`, unless that is 0.
  Backlog(Registry& registry, int64_t steps) : registry_(registry), steps_(steps) {}

  // Call it after each push, before the answer. `before` is the step that was answered last.
  void AfterPush(const std::string& name, const std::shared_ptr<Model>& model, int64_t before);

  // Gives the shards of one job a target, which is the first step that none has reached. One that
  // has a target already keeps it, and those that are behind that join it.
  void Aim(const Models& shards);
  // If the job has paused short of its target, makes that the furthest shard's step instead.
  void SettleForPause(const Models& shards);
  // For how long the model has had its target, if it has one.
  std::optional<double> SecondsAimed(const std::shared_ptr<Model>& model) const;

  bool HasPins(const std::shared_ptr<Model>& model) const;
  // The model's earliest pin, unless that is past `step`. It is then never skipped, and stays the
  // earliest until Finish. Both are for one thread at a time for each model.
  std::shared_ptr<const SavedRun> Begin(const std::shared_ptr<Model>& model, int64_t step);
  void Finish(const std::shared_ptr<Model>& model);

  // Lets go of the pins of models that were replaced or deleted.
  void Sweep();

 private:
  struct Pin {
    std::shared_ptr<const SavedRun> run;
    int roundness = 0;  // 1 for an odd multiple, 2 for twice an odd one, and so on. Otherwise 0.
    bool begun = false;
  };
  struct Target {
    int64_t step = 0;
    Stopwatch age;
  };
  struct OfModel {
    std::list<Pin> pins;  // The earliest first.
    std::optional<Target> target;
    uint64_t skipped = 0;
  };

  int Roundness(int64_t before, int64_t step) const;
  const OfModel* Find(const std::shared_ptr<Model>& model) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool HasRoom(const OfModel& own, const Version& version) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Returns whether to pin the step. If there is no room, it skips either that or another.
  bool MakeRoom(const std::string& name, const std::shared_ptr<Model>& model, int64_t step,
                int roundness);

  Registry& registry_;
  const int64_t steps_;
  // Every push takes it, so no memory is pinned or freed under it. Taken before a run's.
  mutable Mutex mutex_;
  std::map<std::weak_ptr<Model>, OfModel, std::owner_less<>> models_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ema

#endif  // EMA_SERVER_STORAGE_CHECKPOINT_BACKLOG_H_
