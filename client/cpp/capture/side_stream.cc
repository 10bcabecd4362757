#include "client/cpp/capture/side_stream.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "common/base/status.h"

namespace ema {
namespace {

// PCIe 4 moves this in about 1.3 ms, which is the most that a copy of the trainer's then waits. The
// bus is idle while the thread wakes between two pieces, so smaller ones would waste more of it.
constexpr int64_t kPieceBytes = int64_t{32} << 20;
// A permit wakes the thread at once. Only a stop has to be looked for.
constexpr std::chrono::milliseconds kPermitPoll(50);

bool IsDecided(const std::shared_future<bool>& permitted, std::chrono::milliseconds time) {
  return permitted.wait_for(time) == std::future_status::ready;
}

}  // namespace

SideStream::SideStream(const cuda::Gpu& gpu, cuda::Handle stream)
    : gpu_(gpu), stream_(std::move(stream)), thread_([this] { Run(); }) {}

SideStream::~SideStream() {
  Flush();
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
  }
  changed_.NotifyAll();
  thread_.join();
}

absl::StatusOr<SideStream::Issued> SideStream::Start(Transfer transfer, cuda::Stream after) {
  Flush();
  EMA_ASSIGN_OR_RETURN(cuda::Handle progress, gpu_.NewEvent());
  EMA_RETURN_IF_ERROR(gpu_.Record(progress, after));
  EMA_RETURN_IF_ERROR(gpu_.MakeWait(stream_.get(), progress));
  const MutexLock lock(mutex_);
  task_ = Task{std::move(transfer), std::move(progress)};
  changed_.NotifyAll();
  return task_->issued.get_future().share();
}

void SideStream::Flush() {
  const MutexLock lock(mutex_);
  while (task_) Advance(absl::OkStatus());
}

void SideStream::Run() {
  const MutexLock lock(mutex_);
  while (!stopping_) {
    if (!task_) {
      changed_.Wait(mutex_);
      continue;
    }
    const cuda::Handle progress = task_->progress;
    const std::shared_future<bool> permitted = task_->transfer.permitted;
    mutex_.Unlock();
    const bool is_decided = IsDecided(permitted, kPermitPoll);
    const absl::Status reached = is_decided ? gpu_.Wait(progress) : absl::OkStatus();
    mutex_.Lock();
    if (is_decided && task_ && task_->progress == progress) Advance(reached);
  }
}

absl::Status SideStream::IssuePiece() {
  const std::shared_future<bool>& permitted = task_->transfer.permitted;
  if (!IsDecided(permitted, {}) || !permitted.get()) {
    return absl::CancelledError("the copy was called off");
  }
  std::deque<Span>& spans = task_->transfer.spans;
  for (int64_t room = kPieceBytes; room > 0 && !spans.empty();) {
    Span& span = spans.front();
    const int64_t bytes = std::min(room, span.bytes);
    EMA_RETURN_IF_ERROR(
        gpu_.Copy(cuda::Direction::kToHost, span.host, span.from, bytes, stream_.get()));
    room -= bytes;
    span = {span.host + bytes, span.from + bytes, span.bytes - bytes};
    if (span.bytes == 0) spans.pop_front();
  }
  return gpu_.Record(task_->progress, stream_.get());
}

void SideStream::Advance(absl::Status so_far) {
  if (so_far.ok()) so_far = IssuePiece();
  if (so_far.ok() && !task_->transfer.spans.empty()) return;
  // After a failure too, since the pieces before it are still being written.
  so_far.Update(gpu_.Record(task_->transfer.done, stream_.get()));
  task_->issued.set_value(std::move(so_far));
  task_.reset();
}

}  // namespace ema
