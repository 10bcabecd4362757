// Tensor data on the wire: the tensors' bytes one after another, cut anywhere into messages.

#ifndef EMA_COMMON_PROTOCOL_BYTE_STREAM_H_
#define EMA_COMMON_PROTOCOL_BYTE_STREAM_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "common/tensor/strided.h"

namespace ema {

// Well under gRPC's limit of 4 MiB, and large enough that the cost of a message vanishes.
inline constexpr int64_t kMessageBytes = int64_t{1} << 20;

struct StreamedTensor {
  StridedView view;
  int64_t elements;
};

// Cuts `tensors` into messages. `send` may take the string that it is given.
absl::Status WriteByteStream(std::span<const StreamedTensor> tensors,
                             absl::FunctionRef<absl::Status(std::string&)> send);

// Tells which tensor each byte of a stream belongs to, and notices a wrong length.
class ByteStreamReader {
 public:
  // Called with consecutive ranges of the tensor that was the `index`th to be expected.
  using Sink = absl::FunctionRef<absl::Status(size_t index, int64_t offset, absl::string_view)>;

  // `name` must outlive the reader.
  void Expect(absl::string_view name, int64_t bytes);
  absl::Status Read(absl::string_view data, Sink sink);
  // An error that names the first tensor that is not whole.
  absl::Status CheckComplete();

 private:
  struct Expected {
    absl::string_view name;
    int64_t bytes;
  };

  void SkipWholeTensors();

  std::vector<Expected> expected_;
  size_t index_ = 0;
  int64_t offset_ = 0;
  int64_t total_ = 0;
  int64_t received_ = 0;
};

// Copies a stream into the place of each tensor.
class ByteStreamScatter {
 public:
  void Expect(absl::string_view name, std::byte* place, int64_t bytes);
  absl::Status Read(absl::string_view data);
  absl::Status CheckComplete() { return reader_.CheckComplete(); }

 private:
  ByteStreamReader reader_;
  std::vector<std::byte*> places_;
};

}  // namespace ema

#endif  // EMA_COMMON_PROTOCOL_BYTE_STREAM_H_
