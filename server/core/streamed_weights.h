#ifndef EMA_SERVER_CORE_STREAMED_WEIGHTS_H_
#define EMA_SERVER_CORE_STREAMED_WEIGHTS_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "common/byte_stream.h"
#include "server/core/update.h"

namespace ema {

// Applies a push's byte stream as it arrives. The bytes pass through a small window, which aligns
// them and joins elements that were cut in two, so the daemon never holds the whole weights.
class StreamedWeights {
 public:
  // `update` outlives it.
  explicit StreamedWeights(Update& update);

  absl::Status Read(absl::string_view data);

  // Applies the rest, or says where the stream fell short.
  absl::Status Finish();

 private:
  void Append(size_t tensor, int64_t offset, absl::string_view bytes);
  void OpenPart(size_t tensor, int64_t first);
  void Flush();

  Update& update_;
  ByteStreamReader reader_;
  int64_t capacity_ = 0;
  std::unique_ptr<std::byte[]> window_;
  int64_t used_ = 0;
  std::vector<WeightsPart> parts_;
  int64_t missing_ = 0;  // The bytes that the last part still lacks.
};

}  // namespace ema

#endif  // EMA_SERVER_CORE_STREAMED_WEIGHTS_H_
