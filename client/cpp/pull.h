#ifndef EMA_CLIENT_CPP_PULL_H_
#define EMA_CLIENT_CPP_PULL_H_

#include <string>

#include "absl/status/statusor.h"
#include "client/cpp/channel.h"
#include "ema/client.h"

namespace ema {

// Takes a model's newest version: mapped where the daemon is local, and streamed otherwise.
// `tracker_id` is as in SnapshotOptions.
absl::StatusOr<Snapshot> Pull(Channel& channel, const std::string& name, const Selection& selection,
                              const Patience& patience, uint64_t tracker_id = 0);

}  // namespace ema

#endif  // EMA_CLIENT_CPP_PULL_H_
