#ifndef EMA_SERVER_COMPUTE_MEMORY_BUDGET_H_
#define EMA_SERVER_COMPUTE_MEMORY_BUDGET_H_

#include <cstdint>
#include <functional>
#include <limits>
#include <list>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "common/base/mutex.h"
#include "server/compute/chore.h"
#include "server/compute/quota.h"

namespace ema {

// Keeps buffers that nobody uses, because somebody may soon.
class Cache {
 public:
  virtual ~Cache() = default;

  // Any thread may call it.
  virtual void FreeIdle() = 0;
};

// The host memory that the daemon's buffers take, for as long as anyone holds them. Every buffer is
// charged. Only what may be refused, a reader or a new model, reserves first. Thread-safe.
class MemoryBudget {
 public:
  static constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max();

  explicit MemoryBudget(int64_t bytes = kUnlimited);

  int64_t limit() const { return bytes_.limit(); }
  int64_t used() const { return bytes_.used(); }

  Claim Charge(int64_t bytes) { return bytes_.Take(bytes); }

  // Keeps room for buffers that are about to be charged. RESOURCE_EXHAUSTED if there is none, which
  // for 0 bytes means that the budget is overdrawn.
  absl::StatusOr<Claim> Reserve(int64_t bytes);

  // A reader's lease. `is_held`, and with it all that it owns, is kept until it returns false.
  void AddLease(std::function<bool()> is_held);

  // Drops the leases that have ended, and returns whether any is left. A thread does that too,
  // every so often.
  bool Sweep();

  void AddCache(std::weak_ptr<Cache> cache);

  // Calls `attempt`. If that is RESOURCE_EXHAUSTED, it frees all that nobody uses, and calls it
  // again. Whatever refuses for want of memory or descriptors does so through this.
  absl::Status WithRoom(absl::FunctionRef<absl::Status()> attempt);

 private:
  Quota bytes_;
  Mutex sweeping_;  // When Sweep returns, what an earlier one found has been given back too.
  Mutex mutex_;
  std::list<std::function<bool()>> leases_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::weak_ptr<Cache>> caches_ ABSL_GUARDED_BY(mutex_);
  Chore sweeper_;
};

}  // namespace ema

#endif  // EMA_SERVER_COMPUTE_MEMORY_BUDGET_H_
