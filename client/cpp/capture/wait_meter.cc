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
  absl::Status ended;
  for (const Span& span : spans) ended.Update(span.gpu.Record(span.end, span.stream));
  if (ended.ok() && !spans.empty()) pending_.push_back(std::move(spans));
  status.Update(ended);
  const double seconds = stopwatch.Seconds();
  times_.wait_seconds += seconds;
  if (on_host) times_.stall_seconds += seconds;
  return status;
}

absl::Status WaitMeter::Collect() {
  for (; !pending_.empty(); pending_.pop_front()) {
    double longest = 0;
    for (const Span& span : pending_.front()) {
      EMA_ASSIGN_OR_RETURN(const bool passed, span.gpu.IsDone(span.end));
      if (!passed) return absl::OkStatus();
      EMA_ASSIGN_OR_RETURN(const double seconds, span.gpu.SecondsBetween(span.begin, span.end));
      longest = std::max(longest, seconds);
    }
    times_.stall_seconds += longest;
    for (Span& span : pending_.front()) spare_[span.ordinal].push_back(std::move(span));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<WaitMeter::Span>> WaitMeter::Begin() {
  std::vector<Span> spans;
  for (const int ordinal : model_.gpus()) {
    EMA_ASSIGN_OR_RETURN(Span span, TakeSpan(ordinal));
    EMA_ASSIGN_OR_RETURN(span.stream, model_.CurrentStream(ordinal));
    EMA_ASSIGN_OR_RETURN(const bool capturing, span.gpu.IsCapturing(span.stream));
    if (capturing) continue;  // The events would become part of the graph.
    EMA_RETURN_IF_ERROR(span.gpu.Record(span.begin, span.stream));
    spans.push_back(std::move(span));
  }
  EMA_RETURN_IF_ERROR(Collect());
  return spans;
}

absl::StatusOr<WaitMeter::Span> WaitMeter::TakeSpan(int ordinal) {
  if (std::vector<Span>& spare = spare_[ordinal]; !spare.empty()) {
    Span span = std::move(spare.back());
    spare.pop_back();
    return span;
  }
  EMA_ASSIGN_OR_RETURN(const cuda::Gpu gpu, cuda::Gpu::Open(ordinal));
  Span span{ordinal, gpu};
  EMA_ASSIGN_OR_RETURN(span.begin, gpu.NewTimedEvent());
  EMA_ASSIGN_OR_RETURN(span.end, gpu.NewTimedEvent());
  return span;
}

}  // namespace ema
