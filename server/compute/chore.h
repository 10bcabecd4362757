#ifndef EMA_SERVER_COMPUTE_CHORE_H_
#define EMA_SERVER_COMPUTE_CHORE_H_

#include <chrono>
#include <functional>
#include <thread>
#include <utility>

#include "common/base/mutex.h"

namespace ema {

// Background work on a thread of its own, which sleeps while there is none. Thread-safe.
class Chore {
 public:
  // Is told whether a request has come since its last call, and returns whether there is more to
  // do.
  using Work = std::function<bool(bool requested)>;

  // `work` is called after each request, and then every `interval` while there is more.
  Chore(std::chrono::milliseconds interval, Work work)
      : thread_(&Chore::Repeat, this, interval, std::move(work)) {}

  ~Chore() {
    {
      const MutexLock lock(mutex_);
      stopping_ = true;
    }
    Request();
    thread_.join();
  }

  void Request() {
    const MutexLock lock(mutex_);
    requested_ = true;
    woken_.NotifyAll();
  }

 private:
  void Repeat(std::chrono::milliseconds interval, const Work& work) {
    for (bool more = false, requested = false;; more = work(requested)) {
      const MutexLock lock(mutex_);
      if (more && !requested_) woken_.WaitFor(mutex_, interval);
      while (!more && !requested_) woken_.Wait(mutex_);
      if (stopping_) return;
      requested = std::exchange(requested_, false);
    }
  }

  Mutex mutex_;
  CondVar woken_;
  bool requested_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace ema

#endif  // EMA_SERVER_COMPUTE_CHORE_H_
