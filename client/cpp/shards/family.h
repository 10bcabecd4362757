// Finds a model, or all its shards, among a client's daemons.

#ifndef EMA_CLIENT_CPP_SHARDS_FAMILY_H_
#define EMA_CLIENT_CPP_SHARDS_FAMILY_H_

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "client/cpp/connection/channel.h"
#include "common/protocol/stats.h"

namespace ema {

using Daemons = std::span<const std::shared_ptr<Channel>>;

// The state of a run whose shards have these two.
RunState Worse(RunState a, RunState b);

// The shards of one run. A model that is not sharded has one.
struct Family {
  struct Member {
    int rank;
    std::shared_ptr<Channel> daemon;
    ModelStats stats;  // Under the shard's own name.
  };

  // An error that names the ranks that are missing.
  absl::Status CheckComplete() const;

  ModelStats Summary() const;

  // With no run while a shard is missing.
  absl::StatusOr<RunStatus> Status(const std::string& track) const;

  std::string name;
  int count = 1;
  std::vector<Member> members;  // By rank. There is at least one.
};

// Of several runs of one name it takes one that is going on, or else the latest. A daemon that is
// away is an error, unless the others have all of a run that is going on. A shard's own name gives
// just that shard.
absl::StatusOr<Family> FindFamily(Daemons daemons, const std::string& name,
                                  const Patience& patience);

// In the order of their names.
absl::StatusOr<std::vector<Family>> FindFamilies(Daemons daemons, const Patience& patience);

// The models and shards of this name that one daemon has, of whatever run. Empty means all.
absl::StatusOr<std::vector<ModelStats>> FetchStats(Channel& daemon, const std::string& name,
                                                   const Patience& patience);

}  // namespace ema

#endif  // EMA_CLIENT_CPP_SHARDS_FAMILY_H_
