#ifndef EMA_CLIENT_CLI_TRIAL_DAEMON_H_
#define EMA_CLIENT_CLI_TRIAL_DAEMON_H_

#include <sys/types.h>

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "ema/client.h"

namespace ema {

// A daemon like the one that a tracker would start, but with no checkpoints and in a temporary
// folder. Both go with this object.
class TrialDaemon {
 public:
  // Returns once it serves. An error has the last that it said.
  static absl::StatusOr<std::unique_ptr<TrialDaemon>> Start(ClientOptions client);
  ~TrialDaemon();

  std::string address() const { return "unix:" + folder_ + "/emad.sock"; }

 private:
  explicit TrialDaemon(std::string folder) : folder_(std::move(folder)) {}

  absl::Status Spawn();
  std::string log_file() const { return folder_ + "/log"; }
  std::string LastLogLine() const;

  const std::string folder_;
  pid_t pid_ = 0;  // 0 unless there is a child to wait for.
};

}  // namespace ema

#endif  // EMA_CLIENT_CLI_TRIAL_DAEMON_H_
