// Writes a track's average into another model's weights.

#ifndef EMA_CLIENT_CPP_TRACKER_TEACHER_H_
#define EMA_CLIENT_CPP_TRACKER_TEACHER_H_

#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "client/cpp/capture/tracked_model.h"
#include "client/cpp/session/cast.h"
#include "common/os/thread_pool.h"

namespace ema {

// It knows where the values go, and nothing of when. For one thread.
class Teacher {
 public:
  // What it is given by reference outlives it.
  Teacher(std::shared_ptr<WeightSource> source, TeachOptions options, const TrackedModel& model,
          Dtype shadow, ThreadPool& pool)
      : source_(std::move(source)),
        options_(std::move(options)),
        model_(model),
        shadow_(shadow),
        pool_(pool) {}

  const WeightSource& source() const { return *source_; }
  const TeachOptions& options() const { return options_; }

  // Looks at the source again, and finds each weight in the model. All below needs that first.
  absl::Status Look();
  // After the model has got another run, and perhaps another manifest.
  void Restart();
  // Right after a Refresh of the model.
  absl::Status CheckIsApart() const;

  // Whether it would take no more than a copy out of the daemon's own buffer.
  bool is_as_stored() const { return is_as_stored_; }
  int64_t moving_bytes() const { return moving_.bytes; }
  // For the tensors that move. It takes memory from the first call on.
  absl::StatusOr<std::shared_ptr<Cast>> GetCast();
  bool HasCastOf(int64_t step) const { return cast_ && cast_->step() == step; }

  // All three write either everything or, unless a GPU fails, nothing.
  absl::Status WriteCast();
  absl::Status WriteMoving(TakeSome take);
  // WriteCast or else WriteMoving, and the tensors that are stored once.
  absl::Status WriteAll(TakeSome take, bool has_cast);

 private:
  struct Targets {
    std::vector<size_t> weights;  // One for each tensor.
    std::vector<CastTensor> tensors;
    int64_t bytes = 0;
  };

  absl::Status Arrange();
  std::set<int> GpusOf(const Targets& targets) const;
  // The copies to a GPU have ended when it returns, unless they are from `pinned`.
  absl::Status Write(const Targets& targets, const CastValues& values, const Slot* pinned);

  const std::shared_ptr<WeightSource> source_;
  const TeachOptions options_;
  const TrackedModel& model_;
  const Dtype shadow_;
  ThreadPool& pool_;
  std::vector<Weight> weights_;
  std::optional<uint64_t> arranged_for_;  // The model's generation.
  Targets moving_;
  Targets constant_;
  bool is_as_stored_ = false;
  std::shared_ptr<Cast> cast_;
};

}  // namespace ema

#endif  // EMA_CLIENT_CPP_TRACKER_TEACHER_H_
