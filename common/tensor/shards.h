// Sharded models. To a daemon, each shard is a model of its own, whose tensors are parts and whose
// name is NAME[RANK/COUNT].

#ifndef EMA_COMMON_TENSOR_SHARDS_H_
#define EMA_COMMON_TENSOR_SHARDS_H_

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "common/tensor/tensor.h"

namespace ema {

// A model that is not sharded is rank 0 of 1.
struct ShardName {
  static ShardName Parse(const std::string& text);
  std::string Text() const;

  std::string model;
  int rank = 0;
  int count = 1;
};

// As in "rank 1" or "ranks 0, 2, 3 and 4 more".
std::string RanksText(const std::vector<int>& ranks);

// A whole tensor, and the shards' tensors that cover it, each element once.
struct Tiled {
  struct Tile {
    size_t rank;
    size_t tensor;  // Its position in that rank's manifest.
  };

  TensorSpec spec;
  std::vector<Tile> tiles;
};

// Takes each rank's valid manifest. Of tensors that are the same part, the lowest rank's stands for
// all. A mismatch error names a tensor whose parts overlap, leave a hole or disagree.
absl::StatusOr<std::vector<Tiled>> Tile(std::span<const Manifest> shards);

// These two take parts of one tensor, or the whole of it, with the same dtype. The first may say
// yes to some that have nothing in common.
bool MayOverlap(const TensorSpec& a, const TensorSpec& b);

// Finds those of `bytes`, which begin at byte `offset` of `from`, that `to` has, and where.
absl::Status ForEachOverlap(
    const TensorSpec& from, const TensorSpec& to, int64_t offset, absl::string_view bytes,
    absl::FunctionRef<absl::Status(int64_t offset, absl::string_view bytes)> found);

}  // namespace ema

#endif  // EMA_COMMON_TENSOR_SHARDS_H_
