#include "server/core/run/trainer_order.h"

#include <algorithm>

namespace ema {
namespace {

// In the year 2223. Whatever a client claims, the counter has decades left before it overflows.
constexpr int64_t kHighestObserved = 8'000'000'000'000'000'000;

}  // namespace

int64_t TrainerOrder::Next() {
  const int64_t now = NanosecondsSince1970();
  const MutexLock lock(mutex_);
  // Ahead of a clock that was set back, it goes on at a clock's pace, as other daemons' do.
  const auto elapsed = static_cast<int64_t>(since_last_.Seconds() * 1e9);
  last_ = std::max(now, last_ + 1 + elapsed);
  since_last_ = Stopwatch();
  return last_;
}

void TrainerOrder::Observe(int64_t since) {
  since = std::min(since, kHighestObserved);
  const MutexLock lock(mutex_);
  if (since <= last_) return;
  last_ = since;
  since_last_ = Stopwatch();
}

int64_t TrainerOrder::last() const {
  const MutexLock lock(mutex_);
  return last_;
}

}  // namespace ema
