// Puts whole tensors together from the shards of a model.

#ifndef EMA_CLIENT_CPP_SHARDS_ASSEMBLY_H_
#define EMA_CLIENT_CPP_SHARDS_ASSEMBLY_H_

#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "client/cpp/shards/shard_pins.h"
#include "common/tensor/shards.h"
#include "ema/client.h"

namespace ema {

// The tensors of a snapshot that are still with the daemons, which have them pinned. Thread-safe.
class Assembly {
 public:
  // One of the snapshot's tensors, or a part of it.
  struct Wanted {
    size_t tensor;
    TensorSpec spec;
  };

  // Gets each byte of each wanted tensor once, in no order.
  using Sink = absl::FunctionRef<absl::Status(size_t wanted, int64_t offset, absl::string_view)>;

  // Returns a snapshot that is deferred.
  static absl::StatusOr<Snapshot> Begin(std::shared_ptr<const ShardPins> pins,
                                        const std::string& name, const Selection& selection,
                                        const Patience& patience);

  // Streams from one shard at a time, and only the tensors that hold something wanted.
  absl::Status Read(std::span<const Wanted> wanted, Sink sink) const;

 private:
  absl::Status ReadShard(size_t rank, const std::map<size_t, std::vector<size_t>>& uses,
                         std::span<const Wanted> wanted, Sink sink) const;

  std::shared_ptr<const ShardPins> pins_;
  Selection selection_;
  Patience patience_;
  std::vector<Manifest> shards_;
  std::vector<Tiled> tensors_;
};

}  // namespace ema

#endif  // EMA_CLIENT_CPP_SHARDS_ASSEMBLY_H_
