#ifndef EMA_COMMON_STOPWATCH_H_
#define EMA_COMMON_STOPWATCH_H_

#include <chrono>

namespace ema {

// The time since its construction, on a clock that never jumps.
class Stopwatch {
 public:
  double Seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

}  // namespace ema

#endif  // EMA_COMMON_STOPWATCH_H_
