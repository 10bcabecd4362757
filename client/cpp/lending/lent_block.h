// The shared memory that lent weights live in.

#ifndef EMA_CLIENT_CPP_LENDING_LENT_BLOCK_H_
#define EMA_CLIENT_CPP_LENDING_LENT_BLOCK_H_

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/connection/local_link.h"
#include "common/os/memfd.h"

namespace ema {

// One storage's part of a shared region. To a forked child it is ordinary memory: the child gets
// the values of the moment of the fork, and neither side sees the other's later writes. That costs
// a copy, which forks with no write in between share.
class LentBlock {
 public:
  // The blocks of one new region.
  static absl::StatusOr<std::vector<std::shared_ptr<LentBlock>>> Allocate(
      const std::vector<int64_t>& sizes);

  // Frees the copies that were made for forks.
  static void DropForkCopies();

  ~LentBlock();

  const Mapping& mapping() const { return mapping_; }
  // Null once the block is private.
  const std::shared_ptr<const SharedRegion>& region() const { return region_; }
  int64_t offset() const { return offset_; }

  // Turns it into ordinary memory with the same address and values. Nothing may be writing to it.
  absl::Status MakePrivate();

 private:
  struct All;

  LentBlock(std::shared_ptr<const SharedRegion> region, int64_t offset, Mapping mapping);

  absl::Status UpdateCopy();
  void LeaveRegion();

  std::shared_ptr<const SharedRegion> region_;
  int64_t offset_;
  Mapping mapping_;
  Mapping copy_;
};

}  // namespace ema

#endif  // EMA_CLIENT_CPP_LENDING_LENT_BLOCK_H_
