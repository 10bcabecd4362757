// How long the client waits for the daemon, and what it tells its caller meanwhile.

#ifndef EMA_CLIENT_CPP_CONNECTION_PATIENCE_H_
#define EMA_CLIENT_CPP_CONNECTION_PATIENCE_H_

#include <chrono>
#include <cstdint>
#include <functional>
#include <thread>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "ema/client.h"

namespace ema {

// Every wait is cut into slices of this length, between which it can be interrupted.
inline constexpr std::chrono::milliseconds kWaitSlice(50);

struct Patience {
  // Between two rounds of a poll: an error if the user has interrupted, and otherwise a sleep.
  absl::Status Pause(std::chrono::microseconds time = kWaitSlice) const {
    absl::Status status = check_interrupt ? check_interrupt() : absl::OkStatus();
    if (status.ok()) std::this_thread::sleep_for(time);
    return status;
  }

  double timeout;  // Seconds without progress.
  std::function<absl::Status()> check_interrupt;
  // Whether the daemon has shown, since the last call, that it is at work.
  std::function<bool()> made_progress;
  // As in ClientOptions.
  std::function<void(int64_t done_bytes, int64_t total_bytes)> on_progress;
  // Names the call, so that the daemon can be asked about it. 0 for none.
  uint64_t call_id = 0;
};

inline Patience PatienceOf(const ClientOptions& options) {
  return {options.timeout, options.check_interrupt, nullptr, options.on_progress};
}

// Calls `wait_a_slice` until it returns true. Past the timeout the error is DEADLINE_EXCEEDED.
absl::Status Await(const Patience& patience, absl::FunctionRef<bool()> wait_a_slice);

// Whether an error, of whatever code it has been given since, comes from Await's timeout.
bool IsTimeout(const absl::Status& status);

// Reports one stage of a transfer as ClientOptions::on_progress promises, beginning with 0.
class ByteCount {
 public:
  // `on_progress` may be empty.
  ByteCount(std::function<void(int64_t, int64_t)> on_progress, int64_t total)
      : on_progress_(std::move(on_progress)), total_(total) {
    Add(0);
  }

  void Add(int64_t bytes) {
    done_ += bytes;
    if (on_progress_) on_progress_(done_, total_);
  }

 private:
  const std::function<void(int64_t, int64_t)> on_progress_;
  const int64_t total_;
  int64_t done_ = 0;
};

}  // namespace ema

#endif  // EMA_CLIENT_CPP_CONNECTION_PATIENCE_H_
