#include "server/rpc/service/watched_calls.h"

#include <pthread.h>

#include <algorithm>

#include "server/storage/files/file_system.h"

namespace ema {
namespace {

// Of a core. A thread that only wakes now and then, to see that it is still stuck, takes less.
constexpr double kLeastShare = 0.01;
// A call is given up moments before or after it reaches its handler, so few need remembering.
constexpr size_t kMostGivenUp = 1024;

double SecondsOn(clockid_t clock) {
  timespec time{};
  clock_gettime(clock, &time);
  return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
}

}  // namespace

void WatchedCalls::Begin(uint64_t id, Right right) {
  clockid_t clock{};
  if (id == 0 || pthread_getcpuclockid(pthread_self(), &clock) != 0) return;
  const MutexLock lock(mutex_);
  calls_.insert({id, {clock, right, SecondsOn(clock), DiskOperations()}});
}

void WatchedCalls::End(uint64_t id) {
  if (id == 0) return;
  const MutexLock lock(mutex_);
  calls_.erase(id);
}

Right WatchedCalls::RightOf(uint64_t id) const {
  const MutexLock lock(mutex_);
  const auto found = calls_.find(id);
  return found == calls_.end() ? Right::kFull : found->second.right;
}

WatchedCalls::Answer WatchedCalls::Inquire(uint64_t id) {
  const MutexLock lock(mutex_);
  const auto found = calls_.find(id);
  if (found == calls_.end()) return {};
  const Watched last = found->second;
  const Watched& now = found->second = {last.thread_clock, last.right, SecondsOn(last.thread_clock),
                                        DiskOperations()};
  const bool computes =
      now.thread_seconds - last.thread_seconds > kLeastShare * last.since.Seconds();
  return {true, computes || now.disk_operations != last.disk_operations};
}

void WatchedCalls::GiveUp(uint64_t id) {
  if (IsGivenUp(id)) return;
  const MutexLock lock(mutex_);
  given_up_.push_back(id);
  if (given_up_.size() > kMostGivenUp) given_up_.pop_front();
}

bool WatchedCalls::IsGivenUp(uint64_t id) const {
  if (id == 0) return false;
  const MutexLock lock(mutex_);
  return std::ranges::find(given_up_, id) != given_up_.end();
}

}  // namespace ema
