#ifndef EMA_COMMON_OS_THREAD_POOL_H_
#define EMA_COMMON_OS_THREAD_POOL_H_

#include <cstddef>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "common/base/mutex.h"

namespace ema {

// Threads that help with loops. They sleep while there is none.
class ThreadPool {
 public:
  // `threads` counts the caller of ParallelFor, so 1 starts none. It makes do with those that the
  // system lets it start.
  explicit ThreadPool(int threads);
  ~ThreadPool();

  // Calls `body` for each index below `count` and returns when all calls have. Several threads may
  // call it at once; each works on its own loop, so none waits for another's.
  void ParallelFor(size_t count, absl::FunctionRef<void(size_t)> body);

 private:
  struct Loop;

  void Work();

  Mutex mutex_;
  CondVar work_added_;
  CondVar helper_left_;
  std::vector<Loop*> loops_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::thread> threads_;
};

// Makes the calling thread, and those it starts, wait for their turn when they wake up. They keep
// their share of the CPU, but no longer push the trainer off its core in the middle of a push.
void YieldToTrainer();

// Runs `work` at a low priority, which the threads that it starts inherit, and waits for it. That
// takes a thread of its own, since a priority cannot be raised again. If there is none to be had,
// it runs on the caller's. It must hold no model's locks.
void RunGently(absl::FunctionRef<void()> work);

}  // namespace ema

#endif  // EMA_COMMON_OS_THREAD_POOL_H_
