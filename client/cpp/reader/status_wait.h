#ifndef EMA_CLIENT_CPP_READER_STATUS_WAIT_H_
#define EMA_CLIENT_CPP_READER_STATUS_WAIT_H_

#include <optional>
#include <string>

#include "client/cpp/shards/family.h"
#include "common/base/stopwatch.h"
#include "ema/client.h"

namespace ema {

// Even a timeout of 0 leaves the daemon a moment for its first answer.
inline constexpr double kFirstAnswerSeconds = 1;

absl::Status CheckTimeout(double seconds);

// As against a daemon that is hung, or that answers with an error about the model.
bool IsInterruptedByRestart(const absl::Status& status);

// Waits until a track's status is one that is wanted, through times with no daemon or no model.
class StatusWait {
 public:
  using Wanted = absl::FunctionRef<bool(const RunStatus&)>;

  // `daemons` and `options` outlive it.
  StatusWait(Daemons daemons, const ClientOptions& options, std::string name, std::string track,
             int64_t min_step);

  // Gives up after `timeout` seconds in all, or `longest_outage` seconds with no daemon.
  absl::StatusOr<RunStatus> Until(Wanted wanted, double timeout, double longest_outage);

 private:
  // Both return once `seen_` is wanted.
  // One daemon tells of each change to a model. Shards, and several daemons, are asked in turn.
  absl::Status Listen(Wanted wanted, const Patience& patience);
  absl::Status Poll(Wanted wanted, const Patience& patience);

  absl::Status TimedOut(double timeout);

  const Daemons daemons_;
  const ClientOptions& options_;
  const std::string name_;
  const std::string track_;
  const int64_t min_step_;
  std::optional<RunStatus> seen_;
  std::string shortfall_;  // Which shards were missing or late, when it was seen.
  absl::Status lost_;
  Stopwatch outage_;
  bool timed_out_ = false;
};

}  // namespace ema

#endif  // EMA_CLIENT_CPP_READER_STATUS_WAIT_H_
