// Reading a state folder with no daemon at hand.

#ifndef EMA_CLIENT_CPP_LAUNCH_FOLDER_DAEMON_H_
#define EMA_CLIENT_CPP_LAUNCH_FOLDER_DAEMON_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "client/cpp/connection/channel.h"

namespace ema {

// Starts `program --read-only` on `state_dir`, at a private socket, and waits until it serves. That
// daemon ends with the channel, or soon after this process does.
absl::StatusOr<std::shared_ptr<Channel>> ServeFolder(const std::string& program,
                                                     const std::string& state_dir,
                                                     const Patience& patience);

}  // namespace ema

#endif  // EMA_CLIENT_CPP_LAUNCH_FOLDER_DAEMON_H_
