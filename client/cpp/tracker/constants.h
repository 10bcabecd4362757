// Warns of tensors that are stored once and have been written since.

#ifndef EMA_CLIENT_CPP_TRACKER_CONSTANTS_H_
#define EMA_CLIENT_CPP_TRACKER_CONSTANTS_H_

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "absl/status/status.h"
#include "client/cpp/capture/sampler.h"

namespace ema {

// It compares their stamps, and for writes that those miss, the hashes of their blocks. Each tensor
// is warned of once. The checks need a model whose last Refresh succeeded. For one thread.
class Constants {
 public:
  // `model` outlives it.
  Constants(const TrackedModel& model, Notify notify);

  // Takes the values that they have at the next check for those that are stored.
  void Restart();
  // After Restart: has that check compare them with those of `stored`, where it can.
  void Expect(const Snapshot& stored);

  bool any() const { return learnt_ && tensors_.size() > written_.size(); }

  // Looks at the tensors whose turn it is. It waits for a GPU only the first time, and after a
  // write that their stamps show.
  absl::Status CheckSome();
  // By their bytes alone, since a job may end by loading the values that they have.
  absl::Status CheckAll();
  // As CheckAll, but it returns all that have ever been found written, and warns of none.
  absl::StatusOr<std::vector<size_t>> FindWritten();

 private:
  struct Block {
    size_t tensor;
    int64_t offset;
    int64_t bytes;
    std::optional<uint64_t> hash;
  };

  std::vector<Block> BlocksOf(size_t tensor) const;
  absl::Status Learn();
  bool IsWatched(size_t tensor) const;
  absl::StatusOr<bool> NextStampsHaveChanged();
  absl::Status JudgeStamps();
  void Choose(Block& block);
  absl::Status StartReading();
  absl::Status ReadAll();
  void JudgeReading();
  // The text has the tensors between `before` and `after`.
  void Warn(const char* before, const char* after);
  void WarnOfWrites();

  const TrackedModel& model_;
  const Notify notify_;
  Sampler sampler_;
  bool learnt_ = false;
  int64_t checks_ = 0;

  std::vector<size_t> tensors_;
  std::vector<Stamp> stamps_;
  size_t next_tensor_ = 0;
  std::vector<std::vector<int64_t>> strides_;  // By the manifest's tensors, as they were hashed.

  std::map<size_t, std::vector<Block>> expected_;  // By tensor, in row-major order.
  std::vector<Block> heads_;                       // The first bytes of each tensor.
  std::vector<Block> tails_;                       // All the rest.
  size_t next_head_ = 0;
  size_t next_tail_ = 0;
  std::vector<Block*> reading_;

  std::set<size_t> written_;
  std::vector<size_t> untold_;
};

}  // namespace ema

#endif  // EMA_CLIENT_CPP_TRACKER_CONSTANTS_H_
