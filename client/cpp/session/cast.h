// Tensors of one track in the form that a teacher has them, so that it takes only a copy.

#ifndef EMA_CLIENT_CPP_SESSION_CAST_H_
#define EMA_CLIENT_CPP_SESSION_CAST_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "client/cpp/capture/slot.h"
#include "ema/snapshot.h"

namespace ema {

struct CastTensor {
  bool operator==(const CastTensor&) const = default;

  int64_t bytes() const { return elements * element_size; }
  bool is_reordered() const { return !strides.empty(); }

  uint32_t position;  // In the manifest.
  Dtype stored;       // As the daemon has it.
  Dtype dtype;
  int64_t element_size;
  int64_t elements;
  // The view of its row-major values that has them in the order of the teacher's memory. Both are
  // empty if that is the same order.
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;
};

// Takes a snapshot of the track that has at least the tensors at `positions`, which are in order.
using TakeSome = absl::FunctionRef<absl::StatusOr<Snapshot>(
    std::optional<Dtype> dtype, const std::vector<uint32_t>& positions)>;

// The values of some CastTensors.
struct CastValues {
  // From snapshots, whose memory it shares where they have the right form already.
  static absl::StatusOr<CastValues> Take(const std::vector<CastTensor>& tensors, TakeSome take);

  std::vector<const std::byte*> data;
  std::vector<std::shared_ptr<const Mapping>> memory;
};

// Shared memory that the daemon fills during a push. It is the sender's while a job has it, and
// otherwise the trainer's.
class Cast {
 public:
  // It is pinned for copies to `gpus`, if there are any.
  static absl::StatusOr<std::shared_ptr<Cast>> Create(std::string track,
                                                      std::vector<CastTensor> tensors,
                                                      const std::set<int>& gpus);

  const std::string& track() const { return track_; }
  const std::vector<CastTensor>& tensors() const { return tensors_; }
  int64_t offset(size_t tensor) const { return offsets_[tensor]; }
  // Its events follow the copies to the GPUs, and nothing is written to it before they are done.
  const Slot& slot() const { return *slot_; }
  CastValues values() const;

  // The push after which it has the track, if any.
  const std::optional<int64_t>& step() const { return step_; }
  void Forget() { step_.reset(); }
  // After the daemon has written the row-major values.
  void NoteMade(int64_t step);
  // Fills it without the daemon's writing to it.
  absl::Status Take(int64_t step, TakeSome take);

  // A daemon that never answered may yet write to it, so it is of no more use. For any thread.
  void Spoil() { is_spoilt_ = true; }
  bool is_spoilt() const { return is_spoilt_; }

 private:
  Cast() = default;

  std::byte* data(size_t tensor) const { return slot_->mapping.data() + offsets_[tensor]; }

  std::string track_;
  std::vector<CastTensor> tensors_;
  std::vector<int64_t> offsets_;
  std::shared_ptr<const Slot> slot_;
  std::optional<int64_t> step_;
  std::atomic<bool> is_spoilt_ = false;
};

}  // namespace ema

#endif  // EMA_CLIENT_CPP_SESSION_CAST_H_
