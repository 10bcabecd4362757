#ifndef EMA_CLIENT_CPP_CONNECTION_PULL_H_
#define EMA_CLIENT_CPP_CONNECTION_PULL_H_

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/connection/channel.h"
#include "ema/client.h"

namespace ema {

namespace v1 {
class SnapshotRequest;
}  // namespace v1

// A Snapshot call that has got as far as its data.
struct PullCall {
  struct Place {
    size_t buffer;
    uint64_t offset;
  };

  std::unique_ptr<Call> call;
  std::vector<Place> places;  // Of each tensor, if it comes as a descriptor.
};

v1::SnapshotRequest RequestFor(const std::string& name, const Selection& selection);

// Fills in what the daemon says of `snapshot` before its data.
absl::StatusOr<PullCall> BeginPull(Channel& channel, const v1::SnapshotRequest& request,
                                   const Patience& patience, Snapshot& snapshot);

// Gives them one block of private memory.
absl::Status AllocateTensors(std::span<SnapshotTensor* const> tensors);

// Takes a model's newest version: mapped where the daemon is local, and streamed otherwise.
// `tracker_id` is as in SnapshotOptions. With `reservation_id` it takes what that has pinned.
absl::StatusOr<Snapshot> Pull(Channel& channel, const std::string& name, const Selection& selection,
                              const Patience& patience, uint64_t tracker_id = 0,
                              uint64_t reservation_id = 0);

// The same for any request that needs no connection.
absl::StatusOr<Snapshot> Pull(Channel& channel, v1::SnapshotRequest request,
                              const Patience& patience);

}  // namespace ema

#endif  // EMA_CLIENT_CPP_CONNECTION_PULL_H_
