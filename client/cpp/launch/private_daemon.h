#ifndef EMA_CLIENT_CPP_LAUNCH_PRIVATE_DAEMON_H_
#define EMA_CLIENT_CPP_LAUNCH_PRIVATE_DAEMON_H_

#include <sys/types.h>
#include <unistd.h>

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/connection/channel.h"

namespace ema {

// A daemon at a socket in a temporary folder. Both go with this object, and the daemon is killed,
// so it must have nothing to save. If this process is killed, it ends once it is idle. In a forked
// child, destruction does nothing.
class PrivateDaemon {
 public:
  struct Options {
    std::string program;
    std::string parent;  // Of the temporary folder.
    std::vector<std::string> flags;
    // Whether it gets the settings in the environment, and logs to its folder instead of stderr.
    bool is_trial = false;
  };

  // Returns once it serves, however long that takes.
  static absl::StatusOr<std::unique_ptr<PrivateDaemon>> Start(const Options& options,
                                                              const Patience& patience);
  PrivateDaemon(const PrivateDaemon&) = delete;
  PrivateDaemon& operator=(const PrivateDaemon&) = delete;
  ~PrivateDaemon();

  Channel& channel() const { return *channel_; }
  // Keeps it from ever being idle while this object lasts.
  absl::Status Attach(const Patience& patience);

 private:
  explicit PrivateDaemon(std::string folder) : folder_(std::move(folder)) {}

  absl::Status Spawn(const Options& options, const std::string& address);
  bool IsRunning();
  std::string log_file() const { return folder_ + "/log"; }

  const pid_t owner_ = getpid();
  const std::string folder_;
  pid_t pid_ = 0;  // 0 unless there is a child to wait for.
  std::shared_ptr<Channel> channel_;
  ParentsPtr<Call> attachment_;
};

// Starts `program --read-only` on `state_dir`, at a private socket, and waits until it serves. That
// daemon ends with the channel, or soon after this process does.
absl::StatusOr<std::shared_ptr<Channel>> ServeFolder(const std::string& program,
                                                     const std::string& state_dir,
                                                     const Patience& patience);

}  // namespace ema

#endif  // EMA_CLIENT_CPP_LAUNCH_PRIVATE_DAEMON_H_
