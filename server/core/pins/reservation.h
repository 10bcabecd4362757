// A reader's claim on a step that may be yet to come.

#ifndef EMA_SERVER_CORE_PINS_RESERVATION_H_
#define EMA_SERVER_CORE_PINS_RESERVATION_H_

#include <memory>
#include <optional>
#include <vector>

#include "common/base/mutex.h"
#include "server/core/pins/saved_run.h"
#include "server/core/pins/snapshot.h"

namespace ema {

// Made by Model::Reserve. Once it is pinned, it needs its model no longer. Thread-safe.
class Reservation {
 public:
  // `room` is memory that is given back just before the version is pinned, to make way for it.
  Reservation(HostDevice& host, int64_t step, std::vector<Claim> room)
      : host_(host), step_(step), room_(std::move(room)) {}

  int64_t step() const { return step_; }

  // Null until it is pinned, and an error if that has failed.
  absl::StatusOr<std::shared_ptr<const SavedRun>> pinned() const;

  absl::StatusOr<HeldSnapshot> Snapshot(const std::string& track, SnapshotFilter filter) const;

  // For its model, in this order.
  void MakeWay();
  void Pin(absl::StatusOr<std::shared_ptr<const SavedRun>> run);

 private:
  HostDevice& host_;
  const int64_t step_;
  mutable Mutex mutex_;
  std::vector<Claim> room_ ABSL_GUARDED_BY(mutex_);
  absl::StatusOr<std::shared_ptr<const SavedRun>> pinned_ ABSL_GUARDED_BY(mutex_) = nullptr;
};

}  // namespace ema

#endif  // EMA_SERVER_CORE_PINS_RESERVATION_H_
