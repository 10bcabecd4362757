#include "client/cpp/launch/autostart.h"

#include <linux/mempolicy.h>
#include <sched.h>
#include <spawn.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <future>
#include <optional>
#include <thread>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/base/status.h"
#include "common/base/stopwatch.h"
#include "common/base/text.h"
#include "common/base/typed.h"
#include "common/cuda/gpu.h"
#include "common/protocol/fd_socket.h"
#include "ema/v1/service.pb.h"

namespace ema {
namespace {

constexpr const char* kIdleExitSeconds = "600";
constexpr const char* kDeviceVariable = "EMA_SIDECAR_DEVICE=";
// Loading LibTorch from a cold disk is slow, and is no sign of a hung daemon.
constexpr double kLeastStartSeconds = 60;
// A daemon that is stopping has its address until its last checkpoint is written.
constexpr double kRestartSeconds = 0.5;

// The daemon will serve trainers on other GPUs too, so it must see them all. That changes their
// numbers, so a GPU that this process names for it goes by its UUID.
std::vector<std::string> DaemonVariables() {
  // Otherwise this process need not load the driver.
  const bool is_renumbered = !Variable("CUDA_VISIBLE_DEVICES").empty();
  std::vector<std::string> variables;
  for (char** next = environ; *next != nullptr; ++next) {
    absl::string_view variable = *next;
    // A process can use only one MIG instance, and that would otherwise be the machine's first.
    if (absl::StartsWith(variable, "CUDA_VISIBLE_DEVICES=") &&
        !absl::StrContains(variable, "MIG-")) {
      continue;
    }
    variables.emplace_back(variable);
    if (!is_renumbered || !absl::ConsumePrefix(&variable, kDeviceVariable)) continue;
    // What is wrong with the name is for the daemon to say.
    if (const absl::StatusOr<cuda::GpuId> gpu = cuda::FindGpu(TypedDevice(variable)); gpu.ok()) {
      variables.back() = kDeviceVariable + gpu->uuid;
    }
  }
  return variables;
}

// Lets the calling thread, and the programs that it starts, use every core and memory node that
// the cgroup allows.
void DropBindings() {
  cpu_set_t all;
  std::memset(&all, 0xFF, sizeof(all));
  sched_setaffinity(0, sizeof(all), &all);
  syscall(SYS_set_mempolicy, MPOL_DEFAULT, nullptr, 0);
}

// Whether this call started it. Another trainer may have been quicker.
absl::StatusOr<bool> StartDaemon(const std::string& program, const Address& address,
                                 const std::string& state_dir, Patience patience) {
  std::vector<std::string> words = {program,       "--listen", address.text,
                                    "--state-dir", state_dir,  "--detach"};
  if (Variable("EMA_SIDECAR_IDLE_EXIT").empty()) {
    words.insert(words.end(), {"--idle-exit", kIdleExitSeconds});
  }
  std::vector<std::string> variables = DaemonVariables();
  const auto began = std::filesystem::file_time_type::clock::now();
  pid_t pid = 0;
  // From a thread of its own, so that the trainer keeps its bindings.
  errno = std::async(std::launch::async, [&] {
            DropBindings();
            return posix_spawnp(&pid, program.c_str(), nullptr, nullptr,
                                NullTerminated(words).data(), NullTerminated(variables).data());
          }).get();
  if (errno != 0) {
    return absl::UnavailableError(
        ErrnoError("nobody listens at " + address.text + ", and " + program + " cannot be started")
            .message());
  }

  int status = 0;  // It stays 0 in a process that ignores SIGCHLD, where waitpid fails.
  patience.timeout = std::max(patience.timeout, kLeastStartSeconds);
  absl::Status waited = Await(patience, [&] {
    std::this_thread::sleep_for(kWaitSlice / 5);
    return waitpid(pid, &status, WNOHANG) != 0;
  });
  if (!waited.ok() && !absl::IsDeadlineExceeded(waited)) return waited;
  if (waited.ok() && status == 0) return true;
  if (WIFEXITED(status) && WEXITSTATUS(status) == kAddressInUseExit) return false;
  // A mistake in its options goes to stderr before the log is open, which may be an earlier run's.
  const std::string log = PrepareLogFile(state_dir, address);
  std::error_code ignored;
  const std::string last =
      std::filesystem::last_write_time(log, ignored) < began ? "" : LastLineOf(log);
  return absl::UnavailableError(absl::StrCat("emad did not start; see its output and ", log,
                                             last.empty() ? "" : ", which ends: ", last));
}

// Calls `before_each` before each look.
absl::Status AwaitHealth(Channel& channel, const Patience& patience,
                         absl::FunctionRef<absl::Status()> before_each) {
  // The daemon may be starting beside this process.
  for (std::optional<Stopwatch> waited;;) {
    EMA_RETURN_IF_ERROR(before_each());
    if (!waited) waited.emplace();
    absl::Status health = channel.CheckHealth(
        {std::max(patience.timeout - waited->Seconds(), 0.1), patience.check_interrupt});
    if (!absl::IsUnavailable(health)) return health;
    if (waited->Seconds() >= patience.timeout) {
      return WithAdvice(health, absl::StrCat("waited ", patience.timeout, " s for: emad --listen ",
                                             channel.address().text));
    }
    EMA_RETURN_IF_ERROR(patience.Pause());
  }
}

}  // namespace

std::vector<char*> NullTerminated(std::vector<std::string>& words) {
  std::vector<char*> pointers(words.size() + 1);
  std::ranges::transform(words, pointers.begin(), [](std::string& word) { return word.data(); });
  return pointers;
}

std::string LastLineOf(const std::string& log_file) {
  std::ifstream log(log_file);
  std::string last;
  for (std::string line; std::getline(log, line);) last = line;
  return last;
}

absl::Status AwaitDaemon(Channel& channel, const Patience& patience) {
  return AwaitHealth(channel, patience, absl::OkStatus);
}

absl::StatusOr<std::string> EnsureDaemon(Channel& channel, const std::string& program,
                                         const Patience& patience) {
  const Address& address = channel.address();
  std::string announcement;
  std::optional<Stopwatch> since_try;
  EMA_RETURN_IF_ERROR(AwaitHealth(channel, patience, [&]() -> absl::Status {
    if (!address.is_default || (since_try && since_try->Seconds() < kRestartSeconds) ||
        IsListening(address.path)) {
      return absl::OkStatus();
    }
    const std::string state_dir = DefaultStateDir(address);
    EMA_ASSIGN_OR_RETURN(const bool started, StartDaemon(program, address, state_dir, patience));
    since_try.emplace();
    if (started) {
      announcement = absl::StrCat("started emad at ", address.text, ", with the state folder ",
                                  state_dir, " and the log ", PrepareLogFile(state_dir, address));
    }
    return absl::OkStatus();
  }));
  return announcement;
}

bool HasStoredRuns(const Address& address) {
  std::error_code error;
  return !std::filesystem::is_empty(DefaultStateDir(address) + "/models", error) && !error;
}

absl::StatusOr<std::map<std::string, std::string>> IgnoredVariables(Channel& channel,
                                                                    const Patience& patience) {
  std::map<std::string, std::string> own;
  for (const std::string& variable : DaemonVariables()) {
    const std::pair<std::string, std::string> parts =
        absl::StrSplit(variable, absl::MaxSplits('=', 1));
    if (parts.first.starts_with("EMA_SIDECAR_") && parts.first != "EMA_SIDECAR_ADDRESS" &&
        !Trimmed(parts.second).empty()) {
      own[parts.first] = TypedPath(Trimmed(parts.second));
    }
  }
  v1::DescribeRequest request;
  v1::DescribeResponse response;
  const auto ask = [&] {
    const absl::Status asked = channel.Reconnecting(
        [&] { return channel.Unary("Describe", request, response, patience); });
    return absl::IsUnimplemented(asked) ? absl::OkStatus() : asked;
  };
  if (own.empty()) return own;
  // The daemon first names its variables, so that no other's value is sent, such as a token.
  EMA_RETURN_IF_ERROR(ask());
  for (const auto& [name, value] : own) {
    const bool is_setting = std::ranges::count(response.variables(), name) > 0;
    (*request.mutable_variables())[Printable(name)] = is_setting ? value : "";
  }
  std::error_code ignored;
  request.set_working_folder(std::filesystem::current_path(ignored).string());
  EMA_RETURN_IF_ERROR(ask());
  return std::map<std::string, std::string>(response.ignored().begin(), response.ignored().end());
}

}  // namespace ema
