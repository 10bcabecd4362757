#include "server/compute/memory_budget.h"

#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/base/status.h"

namespace ema {
namespace {

// The kernel does not announce that a reader has let go.
constexpr std::chrono::milliseconds kSweepInterval(500);

}  // namespace

MemoryBudget::MemoryBudget(int64_t bytes)
    : bytes_(bytes), sweeper_(kSweepInterval, [this](bool /*requested*/) { return Sweep(); }) {}

absl::StatusOr<Claim> MemoryBudget::Reserve(int64_t bytes) {
  Claim claim;
  EMA_RETURN_IF_ERROR(WithRoom([&] {
    claim = bytes_.TryTake(bytes);
    if (claim) return absl::OkStatus();
    return absl::ResourceExhaustedError(absl::StrCat(
        bytes > 0 ? absl::StrCat("it needs ", bytes, " bytes of memory, and ") : "", bytes_.used(),
        " bytes are in use; the limit is ", limit(), " (emad --max-memory)"));
  }));
  return claim;
}

void MemoryBudget::AddCache(std::weak_ptr<Cache> cache) {
  const MutexLock lock(mutex_);
  std::erase_if(caches_, [](const std::weak_ptr<Cache>& one) { return one.expired(); });
  caches_.push_back(std::move(cache));
}

absl::Status MemoryBudget::WithRoom(absl::FunctionRef<absl::Status()> attempt) {
  if (absl::Status status = attempt(); !absl::IsResourceExhausted(status)) return status;
  std::vector<std::weak_ptr<Cache>> caches;
  {
    const MutexLock lock(mutex_);
    caches = caches_;
  }
  for (const std::weak_ptr<Cache>& weak : caches) {
    if (const std::shared_ptr<Cache> cache = weak.lock()) cache->FreeIdle();
  }
  Sweep();  // Last, since a lease that has ended keeps its buffer's memory until then.
  return attempt();
}

void MemoryBudget::AddLease(std::function<bool()> is_held) {
  const MutexLock lock(mutex_);
  if (leases_.empty()) sweeper_.Request();
  leases_.push_back(std::move(is_held));
}

bool MemoryBudget::Sweep() {
  const MutexLock one_at_a_time(sweeping_);
  std::list<std::function<bool()>> ended;  // Their memory is freed after the lock is released.
  const MutexLock lock(mutex_);
  for (auto next = leases_.begin(); next != leases_.end();) {
    const auto lease = next++;
    if (!(*lease)()) ended.splice(ended.end(), leases_, lease);
  }
  return !leases_.empty();
}

}  // namespace ema
