// Hashes stretches of a model's memory, which shows the writes that no counter does.

#ifndef EMA_CLIENT_CPP_CAPTURE_SAMPLER_H_
#define EMA_CLIENT_CPP_CAPTURE_SAMPLER_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/capture/slot.h"
#include "client/cpp/capture/tracked_model.h"

namespace ema {

struct Stretch {
  // Whether the tensor's memory is its own from its first byte to its last, as a stretch's must be.
  static bool CanBeOf(const TrackedModel& model, size_t tensor);
  // It ends with the tensor if that is shorter.
  static Stretch Of(const TrackedModel& model, size_t tensor, int64_t offset, int64_t bytes);

  size_t tensor;
  const std::byte* data;
  int64_t bytes;
  int gpu;
};

// Takes one reading at a time. For one thread.
class Sampler {
 public:
  // `model` outlives it.
  explicit Sampler(const TrackedModel& model) : model_(model) {}

  // Allocates what Start would for these.
  absl::Status Reserve(const std::vector<Stretch>& stretches);

  // Reads the host's stretches now, and those on a GPU in the order of the trainer's stream. It
  // waits for nothing, and drops the reading before it.
  absl::Status Start(const std::vector<Stretch>& stretches);

  absl::StatusOr<bool> IsDone() const { return unhashed_.empty() ? true : slot_->IsFilled(); }
  absl::Status Wait() const { return unhashed_.empty() ? absl::OkStatus() : slot_->AwaitFilled(); }

  // One for each stretch, once the reading is done.
  const std::vector<uint64_t>& Hashes();

 private:
  struct Copy {
    size_t position;
    const std::byte* data;
    int64_t bytes;
  };

  const TrackedModel& model_;
  std::shared_ptr<const Slot> slot_;  // Where stretches on GPUs are copied to.
  std::vector<Copy> unhashed_;
  std::vector<uint64_t> hashes_;
};

}  // namespace ema

#endif  // EMA_CLIENT_CPP_CAPTURE_SAMPLER_H_
