// What a push does to each track.

#ifndef EMA_SERVER_CORE_RUN_MOVES_H_
#define EMA_SERVER_CORE_RUN_MOVES_H_

#include <vector>

#include "absl/status/status.h"
#include "server/core/run/push.h"

namespace ema {

// That the pushes which were skipped before it lead up to it, and that their decays are valid.
absl::Status CheckSkipped(const PushSpec& push, const std::vector<TrackSpec>& tracks);

// For the tracks that are due. A push that was skipped adds its own decay to that of `push`.
std::vector<TrackMove> MovesOf(const PushSpec& push, const std::vector<TrackSpec>& tracks,
                               const Version& base);

}  // namespace ema

#endif  // EMA_SERVER_CORE_RUN_MOVES_H_
