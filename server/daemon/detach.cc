#include "server/daemon/detach.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <filesystem>
#include <iostream>
#include <tuple>
#include <vector>

#include "absl/strings/numbers.h"
#include "common/base/status.h"
#include "common/protocol/address.h"

namespace ema {
namespace {

// That of some twenty thousand short runs.
constexpr uintmax_t kLargeLogBytes = uintmax_t{16} << 20;

// An inherited pipe that stayed open here would keep its reader waiting for ever.
void CloseInheritedFiles() {
  std::vector<int> fds;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", ignored)) {
    int fd = 0;
    if (absl::SimpleAtoi(entry.path().filename().string(), &fd) && fd > STDERR_FILENO) {
      fds.push_back(fd);
    }
  }
  for (const int fd : fds) close(fd);
}

absl::StatusOr<Fd> OpenLog(const std::string& log_file) {
  Fd log(
      open(log_file.c_str(), O_WRONLY | O_CREAT | O_APPEND, S_IRUSR | S_IWUSR | S_IRGRP | S_IWGRP));
  if (!log.valid()) return ErrnoError(absl::StrCat("cannot open ", log_file));
  return log;
}

bool SendOutputTo(const Fd& log) {
  return dup2(log.get(), STDOUT_FILENO) >= 0 && dup2(log.get(), STDERR_FILENO) >= 0;
}

[[noreturn]] void AwaitChild(pid_t child, const Fd& pipe, const std::string& log_file) {
  char ready = 0;
  if (read(pipe.get(), &ready, 1) == 1) _exit(0);
  int status = 0;
  const int code =
      waitpid(child, &status, 0) == child && WIFEXITED(status) ? WEXITSTATUS(status) : 1;
  // Trainers that start together each start a daemon, and all but one find the address taken.
  if (code != kAddressInUseExit) std::cerr << "emad did not start; see " << log_file << '\n';
  _exit(code);
}

}  // namespace

absl::StatusOr<Fd> Detach(const std::string& log_file) {
  CloseInheritedFiles();
  EMA_ASSIGN_OR_RETURN(const Fd log, OpenLog(log_file));
  const Fd nothing(open("/dev/null", O_RDONLY));
  std::array<int, 2> ends{};
  if (pipe(ends.data()) != 0) return ErrnoError("cannot create a pipe");
  const Fd from_child(ends[0]);
  Fd to_parent(ends[1]);

  const pid_t child = fork();
  if (child < 0) return ErrnoError("cannot fork");
  if (child > 0) {
    to_parent = Fd();
    AwaitChild(child, from_child, log_file);
  }
  if (setsid() < 0 || chdir("/") != 0 || dup2(nothing.get(), STDIN_FILENO) < 0 ||
      !SendOutputTo(log)) {
    return ErrnoError("cannot detach");
  }
  return to_parent;
}

absl::Status LogTo(const std::string& log_file) {
  EMA_ASSIGN_OR_RETURN(const Fd log, OpenLog(log_file));
  return SendOutputTo(log) ? absl::OkStatus() : ErrnoError("cannot write to " + log_file);
}

absl::Status RotateLog(const std::string& log_file) {
  std::error_code error;
  if (std::filesystem::file_size(log_file, error) < kLargeLogBytes || error)
    return absl::OkStatus();
  std::filesystem::rename(log_file, log_file + ".1", error);
  return error ? absl::InternalError(error.message()) : LogTo(log_file);
}

void ReportReady(Fd parent) {
  // A parent that has gone needs no report.
  if (parent.valid()) std::ignore = write(parent.get(), "r", 1);
}

}  // namespace ema
