#ifndef EMA_COMMON_BASE_STOPWATCH_H_
#define EMA_COMMON_BASE_STOPWATCH_H_

#include <chrono>
#include <cstdint>

namespace ema {

// The time since its construction, on a clock that never jumps.
class Stopwatch {
 public:
  double Seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

// On the wall clock, which may be set back. A trainer's `since` is on this scale.
inline int64_t NanosecondsSince1970() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace ema

#endif  // EMA_COMMON_BASE_STOPWATCH_H_
