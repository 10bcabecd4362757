// Copies lent weights from a GPU to the host, beside the trainer's own work.

#ifndef EMA_CLIENT_CPP_CAPTURE_SIDE_STREAM_H_
#define EMA_CLIENT_CPP_CAPTURE_SIDE_STREAM_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <future>
#include <memory>
#include <optional>
#include <thread>
#include <utility>

#include "absl/status/statusor.h"
#include "common/base/mutex.h"
#include "common/cuda/gpu.h"

namespace ema {

// A GPU serves the copies in one direction in the order of their issue, whatever their streams. So
// that the trainer's own small ones get through, a thread issues the weights one piece at a time.
// That thread waits only for a permit and the GPU. The methods are for one other thread.
class SideStream {
 public:
  struct Span {
    std::byte* host;
    const std::byte* from;
    int64_t bytes;
  };

  // Keeps a transfer back while the daemon may be reading the memory that it goes to. One that is
  // destroyed before it is given calls the transfer off. For one thread.
  class Permit {
   public:
    Permit() = default;
    Permit(const Permit&) = delete;
    ~Permit() { Decide(false); }

    const std::shared_future<bool>& decision() const { return decision_; }
    void Give() { Decide(true); }

   private:
    void Decide(bool given) {
      if (!std::exchange(is_decided_, true)) promise_.set_value(given);
    }

    std::promise<bool> promise_;
    const std::shared_future<bool> decision_ = promise_.get_future().share();
    bool is_decided_ = false;
  };

  struct Transfer {
    std::deque<Span> spans;
    cuda::Handle done;                  // Recorded after the last span.
    std::shared_ptr<const void> owner;  // Kept until then.
    std::shared_future<bool> permitted;
  };

  // Ready once a transfer's `done` is recorded. Before that, the event tells nothing of it.
  using Issued = std::shared_future<absl::Status>;

  // `stream` is one of `gpu`'s, which nothing else uses.
  SideStream(const cuda::Gpu& gpu, cuda::Handle stream);
  ~SideStream();

  // Has the transfer follow all that is on `after` now, and the transfer before it.
  absl::StatusOr<Issued> Start(Transfer transfer, cuda::Stream after) ABSL_LOCKS_EXCLUDED(mutex_);

  // Issues every piece that is left, and does not wait for them. It calls off a transfer whose
  // permit is still to come.
  void Flush() ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  struct Task {
    Transfer transfer;
    cuda::Handle progress;  // When it has passed, the next piece is due.
    std::promise<absl::Status> issued;
  };

  void Run() ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status IssuePiece() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Issues a piece if `so_far` is OK, and ends the task after its last piece or a failure.
  void Advance(absl::Status so_far) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const cuda::Gpu gpu_;
  const cuda::Handle stream_;
  Mutex mutex_;
  CondVar changed_;
  std::optional<Task> task_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace ema

#endif  // EMA_CLIENT_CPP_CAPTURE_SIDE_STREAM_H_
