#include "server/storage/checkpoint/shard_steps.h"

#include <algorithm>
#include <iterator>
#include <limits>
#include <utility>
#include <vector>

#include "common/tensor/shards.h"

namespace ema {
namespace {

// Another daemon may have been killed before it had written the newest.
constexpr int kLeastMultiples = 2;

// Of the newest `count` multiples of `every`, the first checkpoint at or after each.
std::vector<std::string> AtMultiples(const RunCheckpoints& run, int64_t every, size_t count) {
  std::vector<std::string> paths;
  int64_t before = 0;
  for (const auto& [step, path] : run.paths) {
    if (step / every > before / every) paths.push_back(path);
    before = step;
  }
  if (paths.size() > count) paths.erase(paths.begin(), std::prev(paths.end(), count));
  return paths;
}

}  // namespace

ShardSteps::ShardSteps(const Registry& registry, int64_t every, const Retention& retention)
    : registry_(registry),
      every_(every),
      multiples_(std::max(retention.checkpoints, kLeastMultiples)) {}

void ShardSteps::Set(const std::string& name, RunCheckpoints checkpoints) {
  const MutexLock lock(mutex_);
  shards_[name] = std::move(checkpoints);
}

void ShardSteps::Forget(const std::string& name) {
  const MutexLock lock(mutex_);
  shards_.erase(name);
}

std::set<int64_t> ShardSteps::Of(const std::string& name, const std::string& run_id) const {
  std::set<int64_t> steps;
  const MutexLock lock(mutex_);
  const auto found = shards_.find(name);
  if (found == shards_.end() || found->second.run_id != run_id) return steps;
  for (const auto& [step, path] : found->second.paths) steps.insert(step);
  return steps;
}

std::set<std::string> ShardSteps::Needed(const std::string& name) const {
  RunCheckpoints own;
  {
    const MutexLock lock(mutex_);
    if (const auto found = shards_.find(name); found != shards_.end()) own = found->second;
  }
  const ShardName shard = ShardName::Parse(name);
  std::map<int64_t, std::string> common = own.paths;
  int64_t slowest = std::numeric_limits<int64_t>::max();
  int here = 0;
  for (const auto& [other, model] : registry_.Family(shard.model)) {
    if (model->run().Mark().identity.run_id != own.run_id) continue;
    ++here;
    const std::set<int64_t> steps = Of(other, own.run_id);
    std::erase_if(common, [&](const auto& one) { return !steps.contains(one.first); });
    slowest = std::min(slowest, steps.empty() ? 0 : *steps.rbegin());
  }
  std::set<std::string> needed;
  if (!common.empty()) needed.insert(common.rbegin()->second);
  // So that a shard which is always several checkpoints behind still comes to one that is here.
  if (const auto next = own.paths.upper_bound(slowest); next != own.paths.end()) {
    needed.insert(next->second);
  }
  if (every_ > 0 && here < shard.count) {
    for (std::string& path : AtMultiples(own, every_, multiples_)) needed.insert(std::move(path));
  }
  return needed;
}

}  // namespace ema
