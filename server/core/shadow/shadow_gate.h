#ifndef EMA_SERVER_CORE_SHADOW_SHADOW_GATE_H_
#define EMA_SERVER_CORE_SHADOW_SHADOW_GATE_H_

#include <cstdint>
#include <utility>

#include "common/base/mutex.h"

namespace ema {

// Lets one caller at a time at tracks that are updated in place. The trainer goes before every
// reader that waits, so it waits for one copy out at most, however many readers there are.
class ShadowGate {
 public:
  enum class Caller : uint8_t { kTrainer, kReader };

  class Turn {
   public:
    Turn(ShadowGate& gate, Caller caller) : gate_(gate) {
      const int trainer = caller == Caller::kTrainer ? 1 : 0;
      const MutexLock lock(gate_.mutex_);
      gate_.trainers_waiting_ += trainer;
      while (gate_.taken_ || (trainer == 0 && gate_.trainers_waiting_ > 0)) {
        gate_.left_.Wait(gate_.mutex_);
      }
      gate_.trainers_waiting_ -= trainer;
      gate_.taken_ = true;
    }
    Turn(Turn&& other) noexcept : gate_(other.gate_), owns_(std::exchange(other.owns_, false)) {}

    ~Turn() {
      if (!owns_) return;
      const MutexLock lock(gate_.mutex_);
      gate_.taken_ = false;
      gate_.left_.NotifyAll();
    }

   private:
    ShadowGate& gate_;
    bool owns_ = true;
  };

 private:
  Mutex mutex_;
  CondVar left_;
  bool taken_ ABSL_GUARDED_BY(mutex_) = false;
  int trainers_waiting_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace ema

#endif  // EMA_SERVER_CORE_SHADOW_SHADOW_GATE_H_
