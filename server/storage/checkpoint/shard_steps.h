// Which steps each shard has in checkpoints, and which of them its job needs to be read whole.

#ifndef EMA_SERVER_STORAGE_CHECKPOINT_SHARD_STEPS_H_
#define EMA_SERVER_STORAGE_CHECKPOINT_SHARD_STEPS_H_

#include <cstdint>
#include <map>
#include <set>
#include <string>

#include "server/core/model/registry.h"
#include "server/storage/checkpoint/model_folder.h"

namespace ema {

// Thread-safe. Nothing here uses the disk.
class ShardSteps {
 public:
  // `registry` outlives it. Checkpoints are taken at the multiples of `every`, unless that is 0.
  ShardSteps(const Registry& registry, int64_t every, const Retention& retention);

  void Set(const std::string& name, RunCheckpoints checkpoints);
  void Forget(const std::string& name);

  std::set<int64_t> Of(const std::string& name, const std::string& run_id) const;
  // The paths of the shard's checkpoints that must stay, whatever the retention says.
  std::set<std::string> Needed(const std::string& name) const;

 private:
  const Registry& registry_;
  const int64_t every_;
  const size_t multiples_;  // How many stay for the shards on other daemons.
  mutable Mutex mutex_;
  std::map<std::string, RunCheckpoints> shards_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ema

#endif  // EMA_SERVER_STORAGE_CHECKPOINT_SHARD_STEPS_H_
