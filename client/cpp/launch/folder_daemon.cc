#include "client/cpp/launch/folder_daemon.h"

#include <filesystem>

#include "client/cpp/launch/private_daemon.h"
#include "common/base/status.h"

namespace ema {

absl::StatusOr<std::shared_ptr<Channel>> ServeFolder(const std::string& program,
                                                     const std::string& state_dir,
                                                     const Patience& patience) {
  if (std::error_code error; !std::filesystem::is_directory(state_dir + "/models", error)) {
    return absl::NotFoundError(absl::StrCat(state_dir, " is no daemon's state folder: ", state_dir,
                                            "/models: ", error ? error.message() : "not a folder"));
  }
  // Not in $TMPDIR, which on clusters is often too long for a socket.
  absl::StatusOr<std::unique_ptr<PrivateDaemon>> started = PrivateDaemon::Start(
      {program,
       "/tmp",
       {"--state-dir", state_dir, "--read-only", "--idle-exit", "5", "--log-level", "error"}},
      patience);
  EMA_RETURN_IF_ERROR(WithContext(started.status(), "cannot read " + state_dir));
  const std::shared_ptr<PrivateDaemon> daemon = *std::move(started);
  EMA_RETURN_IF_ERROR(daemon->Attach(patience));
  return std::shared_ptr<Channel>(daemon, &daemon->channel());
}

}  // namespace ema
