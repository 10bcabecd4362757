#include "common/os/thread_pool.h"

#include <sched.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <system_error>

namespace ema {

struct ThreadPool::Loop {
  size_t count;
  absl::FunctionRef<void(size_t)> body;
  std::atomic<size_t> next = 0;
  int helpers = 0;  // Guarded by the pool's mutex.

  void Run() {
    for (size_t index = next++; index < count; index = next++) body(index);
  }
};

ThreadPool::ThreadPool(int threads) {
  try {
    for (int i = 1; i < threads; ++i) threads_.emplace_back([this] { Work(); });
  } catch (const std::system_error& /*error*/) {
    return;  // A loop gives the same result with any number.
  }
}

ThreadPool::~ThreadPool() {
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
  }
  work_added_.NotifyAll();
  for (std::thread& thread : threads_) thread.join();
}

void ThreadPool::ParallelFor(size_t count, absl::FunctionRef<void(size_t)> body) {
  Loop loop{count, body};
  if (count < 2 || threads_.empty()) return loop.Run();
  {
    const MutexLock lock(mutex_);
    loops_.push_back(&loop);
  }
  work_added_.NotifyAll();
  loop.Run();
  const MutexLock lock(mutex_);
  std::erase(loops_, &loop);
  while (loop.helpers > 0) helper_left_.Wait(mutex_);
}

void ThreadPool::Work() {
  const MutexLock lock(mutex_);
  while (!stopping_) {
    if (loops_.empty()) {
      work_added_.Wait(mutex_);
      continue;
    }
    Loop* loop = *std::min_element(loops_.begin(), loops_.end(), [](const Loop* a, const Loop* b) {
      return a->helpers < b->helpers;
    });
    ++loop->helpers;
    mutex_.Unlock();
    loop->Run();
    mutex_.Lock();
    std::erase(loops_, loop);
    if (--loop->helpers == 0) helper_left_.NotifyAll();
  }
}

void YieldToTrainer() {
  if (sched_getscheduler(0) != SCHED_OTHER) return;  // The user chose a policy.
  const sched_param none{};
  sched_setscheduler(0, SCHED_BATCH, &none);
}

void RunGently(absl::FunctionRef<void()> work) {
  // It gets a tenth of a core that is in demand. At 19 it could starve for many minutes.
  constexpr int kNiceness = 10;
  std::future<void> done;
  try {
    done = std::async(std::launch::async, [&] {
      const auto self = static_cast<id_t>(syscall(SYS_gettid));
      setpriority(PRIO_PROCESS, self, getpriority(PRIO_PROCESS, self) + kNiceness);
      work();
    });
  } catch (const std::system_error& /*error*/) {
    return work();
  }
  done.get();
}

}  // namespace ema
