#ifndef EMA_CLIENT_CPP_TRACKER_SLOTS_H_
#define EMA_CLIENT_CPP_TRACKER_SLOTS_H_

#include <memory>
#include <utility>
#include <vector>

#include "client/cpp/session/job_queue.h"
#include "client/cpp/tracker/long_wait.h"

namespace ema {

// The slots that a tracker's pushes take turns in: two small ones, or one large. For one thread.
class Slots {
 public:
  // `long_wait` outlives it.
  Slots(LongWait& long_wait, Notify notify) : long_wait_(long_wait), notify_(std::move(notify)) {}

  // Whether Take would wait for the daemon, or the push's side streams would.
  bool IsBusy(const SlotSize& size, const JobQueue& queue) const;
  // One that nothing else uses, but for its part for side streams.
  absl::StatusOr<std::shared_ptr<const Slot>> Take(const SlotSize& size, JobQueue& queue);

  // As Tracker::BorrowSlot, while no job is pending.
  absl::StatusOr<std::shared_ptr<const Mapping>> Borrow();

  // Frees the memory of a large slot at once, which may wait for the daemon.
  absl::Status GiveBack(JobQueue& queue);
  void Clear() { slots_.clear(); }

 private:
  absl::Status AwaitDone(const Slot& slot, JobQueue& queue);

  LongWait& long_wait_;
  const Notify notify_;
  std::vector<std::shared_ptr<const Slot>> slots_;  // The one that was used last is last.
  std::weak_ptr<const Mapping> borrowed_;
  bool warned_of_page_lock_ = false;
};

}  // namespace ema

#endif  // EMA_CLIENT_CPP_TRACKER_SLOTS_H_
