#include "client/cpp/launch/private_daemon.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <string_view>

#include "client/cpp/launch/autostart.h"
#include "common/base/status.h"
#include "ema/v1/service.pb.h"

namespace ema {

absl::StatusOr<std::unique_ptr<PrivateDaemon>> PrivateDaemon::Start(const Options& options,
                                                                    const Patience& patience) {
  std::string folder = options.parent + "/ema-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) return ErrnoError("cannot create " + folder);
  std::unique_ptr<PrivateDaemon> self(new PrivateDaemon(folder));
  EMA_ASSIGN_OR_RETURN(const Address address, ResolveAddress("unix:" + folder + "/emad.sock"));
  EMA_ASSIGN_OR_RETURN(self->channel_, Channel::Create(address));
  EMA_RETURN_IF_ERROR(self->Spawn(options, address.text));
  while (true) {
    absl::Status health = self->channel_->CheckHealth(patience);
    if (health.ok()) return self;
    if (!absl::IsUnavailable(health)) return health;
    if (!self->IsRunning()) {
      const std::string last = LastLineOf(self->log_file());
      return absl::UnavailableError(last.empty() ? "emad ended before it served" : last);
    }
    EMA_RETURN_IF_ERROR(patience.Pause(kWaitSlice / 5));
  }
}

PrivateDaemon::~PrivateDaemon() {
  if (getpid() != owner_) return;
  attachment_.reset();
  if (IsRunning()) {
    kill(pid_, SIGKILL);
    waitpid(pid_, nullptr, 0);
  }
  std::error_code ignored;
  std::filesystem::remove_all(folder_, ignored);
}

absl::Status PrivateDaemon::Attach(const Patience& patience) {
  EMA_ASSIGN_OR_RETURN(attachment_, channel_->Start("Attach", patience));
  v1::AttachResponse attached;
  return attachment_->Expect(attached, "connection");
}

absl::Status PrivateDaemon::Spawn(const Options& options, const std::string& address) {
  std::vector<std::string> words = {options.program, "--listen", address};
  if (options.is_trial) words.insert(words.end(), {"--state-dir", folder_});
  words.insert(words.end(), options.flags.begin(), options.flags.end());
  std::vector<char*> argv = NullTerminated(words);
  std::vector<char*> variables;
  for (char** one = environ; *one != nullptr; ++one) {
    if (options.is_trial || !std::string_view(*one).starts_with("EMA_SIDECAR_")) {
      variables.push_back(*one);
    }
  }
  variables.push_back(nullptr);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  if (options.is_trial) {
    posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log_file().c_str(),
                                     O_WRONLY | O_CREAT, S_IRUSR | S_IWUSR);
  }
  posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
  // In a group of its own, it outlasts a Ctrl-C that its client catches.
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  const int error =
      posix_spawnp(&pid_, argv[0], &actions, &attributes, argv.data(), variables.data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (error == 0) return absl::OkStatus();
  pid_ = 0;
  errno = error;
  return absl::UnavailableError(ErrnoError("cannot run " + options.program).message());
}

bool PrivateDaemon::IsRunning() {
  if (pid_ != 0 && waitpid(pid_, nullptr, WNOHANG) != 0) pid_ = 0;
  return pid_ != 0;
}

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
