#include "client/cli/trial_daemon.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <thread>
#include <vector>

#include "client/cpp/patience.h"
#include "common/address.h"
#include "common/status.h"

namespace ema {
namespace {

// Loading LibTorch from a cold disk is slow.
constexpr double kLeastStartSeconds = 60;
// In case this process is killed.
constexpr const char* kIdleExit = "1m";

// The one that was installed with this emactl, or else that in $PATH.
std::string Program() {
  std::error_code ignored;
  const std::string beside =
      std::filesystem::read_symlink("/proc/self/exe", ignored).replace_filename("emad");
  return access(beside.c_str(), X_OK) == 0 ? beside : "emad";
}

}  // namespace

absl::StatusOr<std::unique_ptr<TrialDaemon>> TrialDaemon::Start(ClientOptions client) {
  EMA_ASSIGN_OR_RETURN(const Address usual, ResolveAddress(client.address));
  // Beside the usual socket's folder, and no longer than it, so that the socket's path fits.
  std::string folder =
      std::filesystem::path(usual.path).parent_path().replace_filename("ema-XXXXXX");
  if (mkdtemp(folder.data()) == nullptr) return ErrnoError("cannot create " + folder);
  std::unique_ptr<TrialDaemon> daemon(new TrialDaemon(folder));
  EMA_RETURN_IF_ERROR(daemon->Spawn());

  client.address = daemon->address();
  EMA_ASSIGN_OR_RETURN(const Client asker, Client::Create(client));
  const Patience patience{std::max(client.timeout, kLeastStartSeconds), client.check_interrupt};
  EMA_RETURN_IF_ERROR(Await(patience, [&] {
    std::this_thread::sleep_for(kWaitSlice);
    if (waitpid(daemon->pid_, nullptr, WNOHANG) != 0) daemon->pid_ = 0;
    return daemon->pid_ == 0 || asker.Health().ok();
  }));
  if (daemon->pid_ == 0) return absl::UnavailableError(daemon->LastLogLine());
  return daemon;
}

TrialDaemon::~TrialDaemon() {
  if (pid_ != 0) {
    kill(pid_, SIGKILL);
    waitpid(pid_, nullptr, 0);
  }
  std::error_code ignored;
  std::filesystem::remove_all(folder_, ignored);
}

absl::Status TrialDaemon::Spawn() {
  std::vector<std::string> words = {
      Program(), "--listen",       address(),          "--state-dir",      folder_, "--idle-exit",
      kIdleExit, "--detach=false", "--no-checkpoints", "--metrics-listen", ""};
  std::vector<char*> argv(words.size() + 1);
  std::ranges::transform(words, argv.begin(), [](std::string& word) { return word.data(); });
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log_file().c_str(), O_WRONLY | O_CREAT,
                                   S_IRUSR | S_IWUSR);
  posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
  const int error = posix_spawnp(&pid_, argv[0], &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error == 0) return absl::OkStatus();
  pid_ = 0;
  errno = error;
  return ErrnoError("cannot run " + words[0]);
}

std::string TrialDaemon::LastLogLine() const {
  std::ifstream log(log_file());
  std::string last = "it ended without a word";
  for (std::string line; std::getline(log, line);) last = line;
  return last;
}

}  // namespace ema
