#ifndef EMA_CLIENT_CPP_LAUNCH_AUTOSTART_H_
#define EMA_CLIENT_CPP_LAUNCH_AUTOSTART_H_

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/connection/channel.h"

namespace ema {

// Empty if there is none.
std::string LastLineOf(const std::string& log_file);

// Waits for the daemon to serve.
absl::Status AwaitDaemon(Channel& channel, const Patience& patience);

// As AwaitDaemon. At the default address, if nobody listens, it first starts
// `program` there, detached, and returns a line that says where that daemon can be found.
// That is empty if it has started none.
absl::StatusOr<std::string> EnsureDaemon(Channel& channel, const std::string& program,
                                         const Patience& patience);

// Whether the daemon that EnsureDaemon would start has anything on its disk.
bool HasStoredRuns(const Address& address);

// By variable, a warning about each one of this process's that the daemon does not honour. A daemon
// of an earlier release gives none.
absl::StatusOr<std::map<std::string, std::string>> IgnoredVariables(Channel& channel,
                                                                    const Patience& patience);

// As posix_spawn takes its arguments and variables. The result points into `words`.
std::vector<char*> NullTerminated(std::vector<std::string>& words);

}  // namespace ema

#endif  // EMA_CLIENT_CPP_LAUNCH_AUTOSTART_H_
