#ifndef EMA_CLIENT_CPP_PULL_H_
#define EMA_CLIENT_CPP_PULL_H_

#include <string>

#include "absl/status/statusor.h"
#include "client/cpp/channel.h"
#include "ema/client.h"

namespace ema {

// Takes a model's newest version: mapped where the daemon is local, and streamed otherwise.
absl::StatusOr<Snapshot> Pull(Channel& channel, const std::string& name, const Selection& selection,
                              const Patience& patience);

}  // namespace ema

#endif  // EMA_CLIENT_CPP_PULL_H_
