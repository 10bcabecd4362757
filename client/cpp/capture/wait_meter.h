// Measures what a tracker's calls cost the trainer.

#ifndef EMA_CLIENT_CPP_CAPTURE_WAIT_METER_H_
#define EMA_CLIENT_CPP_CAPTURE_WAIT_METER_H_

#include <deque>
#include <map>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "client/cpp/capture/tracked_model.h"
#include "common/cuda/gpu.h"

namespace ema {

struct TrainerTimes {
  double wait_seconds = 0;   // What its thread spent in the calls.
  double stall_seconds = 0;  // For how long they kept training from going on.
};

// A trainer's thread runs ahead of its GPU. A wait of the thread is free while the GPU has work,
// and the thread does not see its stream wait. So a call's stall is the time between two events
// that the stream gets before and after it. With no weights on a GPU, it is the thread's wait.
// For one thread.
class WaitMeter {
 public:
  // `model` outlives it.
  explicit WaitMeter(const TrackedModel& model) : model_(model) {}

  absl::Status Time(absl::FunctionRef<absl::Status()> call);

  // Adds the stalls of the calls that every GPU has passed. It waits for nothing.
  absl::Status Collect();

  const TrainerTimes& times() const { return times_; }

 private:
  // One call on one GPU.
  struct Span {
    int ordinal;
    cuda::Gpu gpu;
    cuda::Stream stream;
    cuda::Handle begin;
    cuda::Handle end;
  };

  absl::StatusOr<std::vector<Span>> Begin();
  absl::StatusOr<Span> TakeSpan(int ordinal);

  const TrackedModel& model_;
  std::map<int, std::vector<Span>> spare_;  // By GPU.
  std::deque<std::vector<Span>> pending_;   // By call, the oldest first.
  TrainerTimes times_;
};

}  // namespace ema

#endif  // EMA_CLIENT_CPP_CAPTURE_WAIT_METER_H_
