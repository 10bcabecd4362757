#ifndef EMA_SERVER_COMPUTE_QUOTA_H_
#define EMA_SERVER_COMPUTE_QUOTA_H_

#include <atomic>
#include <cstdint>
#include <memory>

namespace ema {

// A share of something, which goes back with the last copy of the pointer.
using Claim = std::shared_ptr<const void>;

// Counts what is in use against a limit. Thread-safe. A claim may outlive it.
class Quota {
 public:
  explicit Quota(int64_t limit) : limit_(limit) {}

  int64_t limit() const { return limit_; }
  int64_t used() const { return *used_; }

  // Null if that would pass the limit.
  Claim TryTake(int64_t amount) {
    for (int64_t before = *used_; amount <= limit_ - before;) {
      if (used_->compare_exchange_weak(before, before + amount)) return ClaimOf(amount);
    }
    return nullptr;
  }

  // Whatever the limit.
  Claim Take(int64_t amount) {
    *used_ += amount;
    return ClaimOf(amount);
  }

 private:
  Claim ClaimOf(int64_t amount) const {
    return {used_.get(), [used = used_, amount](const void* /*same*/) { *used -= amount; }};
  }

  const int64_t limit_;
  const std::shared_ptr<std::atomic<int64_t>> used_ = std::make_shared<std::atomic<int64_t>>(0);
};

}  // namespace ema

#endif  // EMA_SERVER_COMPUTE_QUOTA_H_
