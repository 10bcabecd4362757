// Lets a client ask how its long call is getting on.

#ifndef EMA_SERVER_RPC_SERVICE_WATCHED_CALLS_H_
#define EMA_SERVER_RPC_SERVICE_WATCHED_CALLS_H_

#include <cstdint>
#include <ctime>
#include <deque>
#include <map>

#include "common/base/mutex.h"
#include "common/base/stopwatch.h"
#include "server/rpc/connections/access.h"

namespace ema {

// A call is at work while its thread computes, or while the disk moves. A call's id
// is the client's choice, and 0 stands for one that is not watched. Thread-safe.
class WatchedCalls {
 public:
  // As ema.v1.InquireResponse.
  struct Answer {
    bool under_way = false;
    bool at_work = false;
  };

  // Both on the call's own thread.
  void Begin(uint64_t id, Right right);
  void End(uint64_t id);

  // What the call needed, or the full right if there is no such call.
  Right RightOf(uint64_t id) const;
  Answer Inquire(uint64_t id);

  // The call need not have begun yet.
  void GiveUp(uint64_t id);
  bool IsGivenUp(uint64_t id) const;

 private:
  // With the readings of the last inquiry.
  struct Watched {
    clockid_t thread_clock;
    Right right;
    double thread_seconds;
    uint64_t disk_operations;
    Stopwatch since;
  };

  mutable Mutex mutex_;
  std::map<uint64_t, Watched> calls_ ABSL_GUARDED_BY(mutex_);
  std::deque<uint64_t> given_up_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ema

#endif  // EMA_SERVER_RPC_SERVICE_WATCHED_CALLS_H_
