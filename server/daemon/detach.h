#ifndef EMA_SERVER_DAEMON_DETACH_H_
#define EMA_SERVER_DAEMON_DETACH_H_

#include <string>

#include "absl/status/statusor.h"
#include "common/os/memfd.h"

namespace ema {

// Goes on in a child that has a session of its own, none of the parent's files, and `log_file` for
// its output, so that it outlives the terminal and whoever started it. Call it before any thread
// exists. The parent does not return: it exits with 0 after ReportReady, or with the child's exit
// code if the child ends first.
absl::StatusOr<Fd> Detach(const std::string& log_file);

// Sends the output to `log_file` from now on.
absl::Status LogTo(const std::string& log_file);

// If `log_file` has grown large, adds ".1" to its name and goes on in a new one. Call it only while
// no other daemon can be using the file.
absl::Status RotateLog(const std::string& log_file);

void ReportReady(Fd parent);

}  // namespace ema

#endif  // EMA_SERVER_DAEMON_DETACH_H_
