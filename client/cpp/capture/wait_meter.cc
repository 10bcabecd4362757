#include "client/cpp/capture/wait_meter.h"

#include <algorithm>
#include <utility>

#include "common/base/status.h"
#include "common/base/stopwatch.h"

namespace ema {

absl::Status WaitMeter::Time(absl::FunctionRef<absl::Status()> call) {
  const Stopwatch stopwatch;
  const bool on_host = model_.gpus().empty();
  EMA_ASSIGN_OR_RETURN(std::vector<Span> spans, Begin());
  absl::Status status = call();
  status.Update(End(std::move(spans)));
  const double seconds = stopwatch.Seconds();
  times_.wait_seconds += seconds;
  if (on_host) times_.stall_seconds += seconds;
  return status;
}

absl::Status WaitMeter::Collect() {
  for (; !pending_.empty(); pending_.pop_front()) {
    double longest = 0;
    for (const Span& span : pending_.front()) {
      const cuda::Gpu& gpu = lanes_.at(span.ordinal).gpu;
      EMA_ASSIGN_OR_RETURN(const bool passed, gpu.IsDone(span.end));
      if (!passed) return absl::OkStatus();
      EMA_ASSIGN_OR_RETURN(const double seconds, gpu.SecondsBetween(span.begin, span.end));
      longest = std::max(longest, seconds);
    }
    times_.stall_seconds += longest;
    for (Span& span : pending_.front()) lanes_.at(span.ordinal).spare.push_back(std::move(span));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<WaitMeter::Span>> WaitMeter::Begin() {
  std::vector<Span> spans;
  for (const int ordinal : model_.gpus()) {
    EMA_ASSIGN_OR_RETURN(Span span, TakeSpan(ordinal));
    EMA_ASSIGN_OR_RETURN(span.stream, model_.CurrentStream(ordinal));
    const cuda::Gpu& gpu = lanes_.at(ordinal).gpu;
    EMA_ASSIGN_OR_RETURN(const bool capturing, gpu.IsCapturing(span.stream));
    if (capturing) continue;  // The events would become part of the graph.
    EMA_RETURN_IF_ERROR(gpu.Record(span.begin, span.stream));
    spans.push_back(std::move(span));
  }
  EMA_RETURN_IF_ERROR(Collect());
  return spans;
}

absl::StatusOr<WaitMeter::Span> WaitMeter::TakeSpan(int ordinal) {
  if (!lanes_.contains(ordinal)) {
    EMA_ASSIGN_OR_RETURN(const cuda::Gpu gpu, cuda::Gpu::Open(ordinal));
    lanes_.emplace(ordinal, Lane{gpu});
  }
  Lane& lane = lanes_.at(ordinal);
  Span span{ordinal};
  if (lane.spare.empty()) {
    EMA_ASSIGN_OR_RETURN(span.begin, lane.gpu.NewTimedEvent());
    EMA_ASSIGN_OR_RETURN(span.end, lane.gpu.NewTimedEvent());
  } else {
    span = std::move(lane.spare.back());
    lane.spare.pop_back();
  }
  return span;
}

absl::Status WaitMeter::End(std::vector<Span> spans) {
  for (const Span& span : spans) {
    EMA_RETURN_IF_ERROR(lanes_.at(span.ordinal).gpu.Record(span.end, span.stream));
  }
  if (!spans.empty()) pending_.push_back(std::move(spans));
  return absl::OkStatus();
}

}  // namespace ema
