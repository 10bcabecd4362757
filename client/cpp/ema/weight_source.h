// How a tracker sees a model. ema/torch.h implements it for LibTorch, and the Python package for
// PyTorch; implement it yourself to track weights that live anywhere else.

#ifndef EMA_CLIENT_CPP_EMA_WEIGHT_SOURCE_H_
#define EMA_CLIENT_CPP_EMA_WEIGHT_SOURCE_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "common/os/memfd.h"
#include "common/tensor/tensor.h"

namespace ema {

// What a tensor is to its model. With the tracker's options, this gives its rule.
enum class Role : uint8_t {
  kTrainable,
  kPlain,  // Not a parameter or a buffer of a module. It is treated as trainable.
  kFrozen,
  kBuffer,
  kExactBuffer,  // A buffer whose average would be wrong, such as a unit vector.
  kQuantized,    // A frozen weight's packed bytes, or a table to read them with. It has no average.
  kTeacher,      // It is given the average, and so is left out of it.
};

inline constexpr int kOnHost = -1;

// One name in a model's state. Names with the same address, dtype, shape and strides are tied.
struct Weight {
  TensorSpec spec;  // Its name, dtype and shape, and in a shard its part.
  Role role = Role::kTrainable;
  const std::byte* data = nullptr;  // The first element.
  std::vector<int64_t> strides;     // In elements. Empty means row-major.
  // Whether the trainer promises to call Fence before each write to it.
  bool fenced = false;
  // Whether `data` is only a mirror of the tensor, which UpdateMirrors must fill.
  bool mirrored = false;
  // Why it cannot be read, if it cannot. That is an error unless the tensor is ignored.
  std::string problem;
  // The CUDA device that `data` is on, in its primary context.
  int gpu = kOnHost;
};

// Changes when a tensor is moved or replaced, and when it is written in any way that can be seen.
struct Stamp {
  uintptr_t address = 0;
  int64_t version = 0;

  bool operator==(const Stamp&) const = default;
};

// Called only from within the tracker's methods. Indices are positions in the list of weights.
class WeightSource {
 public:
  // Gives a block of shared memory for each size. A block lasts while its pointer does.
  using Allocate = absl::FunctionRef<absl::StatusOr<std::vector<std::shared_ptr<const Mapping>>>(
      const std::vector<int64_t>& sizes)>;

  virtual ~WeightSource() = default;

  // Brings `weights`, which is empty at first, up to date, and says whether anything but values
  // has changed. It runs at every push, so the answer "no" should be quick.
  virtual absl::StatusOr<bool> Refresh(std::vector<Weight>& weights) = 0;

  // Of the tensors that now stand under these weights' names.
  virtual absl::StatusOr<std::vector<Stamp>> Stamps(const std::vector<size_t>& indices) = 0;

  virtual absl::Status UpdateMirrors(const std::vector<size_t>& /*indices*/) {
    return absl::OkStatus();
  }

  // Moves the storage of as many of these weights as it safely can into shared memory, with every
  // alias and stride kept. The rest are copied at each push.
  virtual absl::Status MoveToShared(const std::vector<size_t>& /*indices*/, Allocate /*allocate*/) {
    return absl::OkStatus();
  }

  // Moves them back. A block that is still in use afterwards becomes private memory where it is.
  virtual absl::Status MoveBack() { return absl::OkStatus(); }

  // The CUstream on which the calling thread now queues its work for this GPU. Null is the default.
  virtual absl::StatusOr<void*> CurrentStream(int /*gpu*/) { return nullptr; }

  // Keeps these weights' present GPU memory allocated while the result lives, which any thread may
  // drop. If it is null, the daemon gets copies of them instead of reading them where they are.
  virtual absl::StatusOr<std::shared_ptr<const void>> Hold(const std::vector<size_t>& /*indices*/) {
    return nullptr;
  }

  // For a teacher, after the tracker has written to these weights or queued that on their GPU. What
  // is mirrored has yet to be copied from its mirror. Of a weight on the host, a hash is of its new
  // bytes.
  virtual absl::Status NoteWritten(const std::vector<size_t>& /*indices*/,
                                   const std::vector<uint64_t>& /*hashes*/) {
    return absl::OkStatus();
  }
};

}  // namespace ema

#endif  // EMA_CLIENT_CPP_EMA_WEIGHT_SOURCE_H_
