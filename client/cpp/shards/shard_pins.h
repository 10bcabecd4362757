// One step that every shard of a model has pinned.

#ifndef EMA_CLIENT_CPP_SHARDS_SHARD_PINS_H_
#define EMA_CLIENT_CPP_SHARDS_SHARD_PINS_H_

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "client/cpp/shards/family.h"

namespace ema {

// A version that one shard's daemon keeps for as long as `call` lasts.
struct ShardPin {
  int rank;
  std::string name;
  std::shared_ptr<Channel> daemon;
  ParentsPtr<Call> call;
  uint64_t id = 0;
  bool pinned = false;
  int64_t step = 0;
  std::set<int64_t> checkpoint_steps;
  bool restored = false;
};

using ShardPins = std::vector<ShardPin>;  // By rank.

// With no call yet.
ShardPins PinsFor(const Family& family);

// Pins `options.step`, or with `mixed_steps` each shard as it is now, or else the first step that
// all can have. It tries again, further ahead, when a shard passes the step before it hears of it.
// An error names the ranks that are missing, late or dead.
absl::StatusOr<ShardPins> PinStep(Daemons daemons, const std::string& name,
                                  const SnapshotOptions& options, const Patience& patience);

// For a job that was lost, and whose shards came back from their checkpoints at unequal steps: pins
// the newest step that all of them have. Nothing for any other job, or if they have none.
absl::StatusOr<std::optional<ShardPins>> PinRestoredStep(const Family& family,
                                                         const Patience& patience);

}  // namespace ema

#endif  // EMA_CLIENT_CPP_SHARDS_SHARD_PINS_H_
