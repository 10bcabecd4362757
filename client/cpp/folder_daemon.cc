#include "client/cpp/folder_daemon.h"

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "common/status.h"
#include "ema/v1/service.pb.h"

namespace ema {
namespace {

// It is never idle while its client lives, which keeps a stream open.
constexpr const char* kIdleExitSeconds = "5";

class FolderDaemon {
 public:
  FolderDaemon() = default;
  FolderDaemon(const FolderDaemon&) = delete;
  FolderDaemon& operator=(const FolderDaemon&) = delete;

  ~FolderDaemon() {
    if (getpid() != owner_) {
      [[maybe_unused]] const Call* parents = attachment_.release();
      return;
    }
    attachment_.reset();
    if (IsRunning()) {
      kill(pid_, SIGKILL);  // It has nothing to save.
      waitpid(pid_, nullptr, 0);
    }
    std::error_code ignored;
    if (!sockets_.empty()) std::filesystem::remove_all(sockets_, ignored);
  }

  absl::Status Start(const std::string& program, const std::string& state_dir,
                     const Patience& patience) {
    // Not $TMPDIR, which on clusters is often too long for a socket.
    std::string folder = "/tmp/ema-sidecar-XXXXXX";
    if (mkdtemp(folder.data()) == nullptr) return ErrnoError("cannot create " + folder);
    sockets_ = folder;
    EMA_ASSIGN_OR_RETURN(const Address address, ResolveAddress("unix:" + folder + "/emad.sock"));
    EMA_RETURN_IF_ERROR(
        Spawn({program, "--listen", address.text, "--state-dir", state_dir, "--read-only",
               "--idle-exit", kIdleExitSeconds, "--log-level", "error"}));
    EMA_ASSIGN_OR_RETURN(channel_, Channel::Create(address));
    // A restore takes as long as the models are large, so only the daemon's end ends the wait.
    for (absl::Status health; !(health = channel_->CheckHealth(patience)).ok();) {
      if (!absl::IsUnavailable(health)) return health;
      if (!IsRunning()) return absl::UnavailableError(program + " ended; see its output");
      if (patience.check_interrupt) EMA_RETURN_IF_ERROR(patience.check_interrupt());
      std::this_thread::sleep_for(kWaitSlice / 5);
    }
    EMA_ASSIGN_OR_RETURN(attachment_, channel_->Start("Attach", patience));
    if (v1::AttachResponse attached; attachment_->Read(attached)) return absl::OkStatus();
    return attachment_->Finish();
  }

  Channel* channel() const { return channel_.get(); }

 private:
  // Settings in the environment are meant for another daemon.
  absl::Status Spawn(std::vector<std::string> words) {
    std::vector<char*> argv;
    argv.reserve(words.size() + 1);
    for (std::string& word : words) argv.push_back(word.data());
    argv.push_back(nullptr);
    std::vector<char*> variables;
    for (char** one = environ; *one != nullptr; ++one) {
      if (!std::string_view(*one).starts_with("EMA_SIDECAR_")) variables.push_back(*one);
    }
    variables.push_back(nullptr);
    // In a group of its own, it outlasts a Ctrl-C that its client catches.
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
    const int error =
        posix_spawnp(&pid_, argv[0], nullptr, &attributes, argv.data(), variables.data());
    posix_spawnattr_destroy(&attributes);
    if (error == 0) return absl::OkStatus();
    pid_ = 0;
    errno = error;
    return absl::UnavailableError(ErrnoError(words[0] + " cannot be started").message());
  }

  bool IsRunning() {
    if (pid_ != 0 && waitpid(pid_, nullptr, WNOHANG) != 0) pid_ = 0;
    return pid_ != 0;
  }

  const pid_t owner_ = getpid();
  pid_t pid_ = 0;
  std::string sockets_;
  std::shared_ptr<Channel> channel_;
  std::unique_ptr<Call> attachment_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<Channel>> ServeFolder(const std::string& program,
                                                     const std::string& state_dir,
                                                     const Patience& patience) {
  if (std::error_code error; !std::filesystem::is_directory(state_dir + "/models", error)) {
    return absl::NotFoundError(absl::StrCat(state_dir, " is no daemon's state folder: ", state_dir,
                                            "/models: ", error ? error.message() : "not a folder"));
  }
  const auto daemon = std::make_shared<FolderDaemon>();
  EMA_RETURN_IF_ERROR(
      WithContext(daemon->Start(program, state_dir, patience), "cannot read " + state_dir));
  return std::shared_ptr<Channel>(daemon, daemon->channel());
}

}  // namespace ema
