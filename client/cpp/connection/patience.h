// How long the client waits for the daemon.

#ifndef EMA_CLIENT_CPP_CONNECTION_PATIENCE_H_
#define EMA_CLIENT_CPP_CONNECTION_PATIENCE_H_

#include <chrono>
#include <cstdint>
#include <functional>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace ema {

// Every wait is cut into slices of this length, between which it can be interrupted.
inline constexpr std::chrono::milliseconds kWaitSlice(50);

struct Patience {
  double timeout;  // Seconds without progress.
  std::function<absl::Status()> check_interrupt;
  // Whether the daemon has shown, since the last call, that it is at work.
  std::function<bool()> made_progress;
  // As in ClientOptions.
  std::function<void(int64_t done_bytes, int64_t total_bytes)> on_progress;
  // Names the call, so that the daemon can be asked about it. 0 for none.
  uint64_t call_id = 0;
};

// Calls `wait_a_slice` until it returns true. Past the timeout the error is DEADLINE_EXCEEDED.
absl::Status Await(const Patience& patience, absl::FunctionRef<bool()> wait_a_slice);

// Whether an error, of whatever code it has been given since, comes from Await's timeout.
bool IsTimeout(const absl::Status& status);

}  // namespace ema

#endif  // EMA_CLIENT_CPP_CONNECTION_PATIENCE_H_
