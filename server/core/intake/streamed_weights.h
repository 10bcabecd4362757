#ifndef EMA_SERVER_CORE_INTAKE_STREAMED_WEIGHTS_H_
#define EMA_SERVER_CORE_INTAKE_STREAMED_WEIGHTS_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "common/protocol/byte_stream.h"
#include "server/core/shadow/update.h"

namespace ema {

// Applies a push's byte stream as it arrives. The bytes pass through a small window, which aligns
// them and joins elements that were cut in two, so the daemon never holds the whole weights.
// An update in place must see them all before it writes, so its window is as large as they are.
class StreamedWeights {
 public:
  // `update` outlives it.
  static absl::StatusOr<StreamedWeights> For(Update& update);

  absl::Status Read(absl::string_view data);

  // The parts that are yet to be applied, which point into the window, or else where the stream
  // fell short.
  absl::StatusOr<std::span<const WeightsPart>> Finish();

 private:
  explicit StreamedWeights(Update& update) : update_(update) {}

  absl::Status Append(size_t tensor, int64_t offset, absl::string_view bytes);
  absl::Status OpenPart(size_t tensor, int64_t first);

  Update& update_;
  ByteStreamReader reader_;
  int64_t capacity_ = 0;
  std::unique_ptr<std::byte[]> window_;
  Claim charge_;  // For a window that holds all the weights.
  int64_t used_ = 0;
  std::vector<WeightsPart> parts_;
  int64_t missing_ = 0;  // The bytes that the last part still lacks.
};

}  // namespace ema

#endif  // EMA_SERVER_CORE_INTAKE_STREAMED_WEIGHTS_H_
