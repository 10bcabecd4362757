// Lossless deltas between two steps' weights. docs/reference/protocol.md specifies the format.

#ifndef EMA_COMMON_PROTOCOL_DELTA_H_
#define EMA_COMMON_PROTOCOL_DELTA_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "common/protocol/byte_stream.h"

namespace ema {

// Deltas work on *flat weights*: the pushed tensors in order, each at a multiple of this.
int64_t FlatAlignment(int64_t element_size);

uint64_t Checksum(std::span<const std::byte> bytes);

// New values for some of the flat weights, as ema.v1.Patch.
struct Patch {
  uint64_t offset;
  uint32_t unit;  // Of the runs in `data`, in bytes. With 0, `data` is plain.
  absl::string_view data;
};

// Takes any input. An error unless the patch is well formed and lies within `size` bytes.
absl::Status ValidatePatch(const Patch& patch, uint64_t size);

// `patch` is valid for the size of `flat`.
void ApplyPatch(const Patch& patch, std::byte* flat);

// Keeps the flat weights of the last step, and finds what the next has changed. For one thread.
class DeltaEncoder {
 public:
  // Takes the new weights. Returns false if there were none of this size before, so that the
  // patches start from zeros.
  bool Absorb(std::span<const StreamedTensor> tensors);

  // Both hold until the next Absorb, and no patch's data is much over kMessageBytes. The first
  // lead from the weights before, and the second from any.
  std::vector<Patch> Changes() const;
  std::vector<Patch> Whole() const;

  std::span<const std::byte> flat() const { return flat_; }

 private:
  struct Piece {
    int64_t offset;
    int64_t end;  // Of the last byte that it writes.
    int64_t unit;
    std::string runs;  // A plain piece has its bytes in `flat_`.
  };

  void AbsorbChunk(int64_t offset, const std::byte* now, int64_t size, int64_t unit);
  Patch Plain(int64_t offset, int64_t end) const;

  std::vector<std::byte> flat_;
  std::vector<Piece> pieces_;
  std::string runs_;
};

}  // namespace ema

#endif  // EMA_COMMON_PROTOCOL_DELTA_H_
