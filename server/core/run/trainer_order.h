#ifndef EMA_SERVER_CORE_RUN_TRAINER_ORDER_H_
#define EMA_SERVER_CORE_RUN_TRAINER_ORDER_H_

#include <cstdint>

#include "common/base/mutex.h"
#include "common/base/stopwatch.h"

namespace ema {

// The counter behind RunIdentity::since. It only rises, whatever the wall clock does. It also keeps
// up with that clock, in nanoseconds since 1970, because nothing else orders the trainers of
// daemons that know nothing of each other. Thread-safe.
class TrainerOrder {
 public:
  // Above every number that it has given or been shown.
  int64_t Next();

  // Shows it a number that another daemon gave.
  void Observe(int64_t since);

  // The highest that it has given or been shown, or 0.
  int64_t last() const;

 private:
  mutable Mutex mutex_;
  int64_t last_ ABSL_GUARDED_BY(mutex_) = 0;
  Stopwatch since_last_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ema

#endif  // EMA_SERVER_CORE_RUN_TRAINER_ORDER_H_
