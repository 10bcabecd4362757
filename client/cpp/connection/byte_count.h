#ifndef EMA_CLIENT_CPP_CONNECTION_BYTE_COUNT_H_
#define EMA_CLIENT_CPP_CONNECTION_BYTE_COUNT_H_

#include <cstdint>
#include <functional>
#include <utility>

namespace ema {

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

#endif  // EMA_CLIENT_CPP_CONNECTION_BYTE_COUNT_H_
