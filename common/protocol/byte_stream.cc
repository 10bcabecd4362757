#include "common/protocol/byte_stream.h"

#include <algorithm>
#include <cstring>

#include "common/base/status.h"
#include "common/tensor/tensor.h"

namespace ema {

absl::Status WriteByteStream(std::span<const StreamedTensor> tensors,
                             absl::FunctionRef<absl::Status(std::string&)> send) {
  std::string message;
  for (const auto& [view, elements] : tensors) {
    for (int64_t first = 0; first < elements;) {
      const auto used = static_cast<int64_t>(message.size());
      const int64_t count = std::min(elements - first, (kMessageBytes - used) / view.element_size);
      if (count == 0) {
        EMA_RETURN_IF_ERROR(send(message));
        message.clear();
        continue;
      }
      if (view.strides.empty()) {
        message.append(reinterpret_cast<const char*>(view.data + first * view.element_size),
                       count * view.element_size);
      } else {
        message.resize(used + count * view.element_size);
        Gather(view, first, count, reinterpret_cast<std::byte*>(message.data() + used));
      }
      first += count;
    }
  }
  return message.empty() ? absl::OkStatus() : send(message);
}

void ByteStreamReader::Expect(absl::string_view name, int64_t bytes) {
  expected_.push_back({name, bytes});
  total_ += bytes;
}

void ByteStreamReader::SkipWholeTensors() {
  while (index_ < expected_.size() && offset_ == expected_[index_].bytes) {
    ++index_;
    offset_ = 0;
  }
}

absl::Status ByteStreamReader::Read(absl::string_view data, Sink sink) {
  received_ += static_cast<int64_t>(data.size());
  if (received_ > total_) {
    return InvalidError("the stream holds more than the ", total_, " bytes of its tensors");
  }
  while (!data.empty()) {
    SkipWholeTensors();
    const absl::string_view part = data.substr(0, expected_[index_].bytes - offset_);
    EMA_RETURN_IF_ERROR(sink(index_, offset_, part));
    offset_ += static_cast<int64_t>(part.size());
    data.remove_prefix(part.size());
  }
  return absl::OkStatus();
}

absl::Status ByteStreamReader::CheckComplete() {
  SkipWholeTensors();
  if (index_ == expected_.size()) return absl::OkStatus();
  return InvalidError("the stream ended in ", TensorText(expected_[index_].name), ", after ",
                      received_, " of ", total_, " bytes");
}

void ByteStreamScatter::Expect(absl::string_view name, std::byte* place, int64_t bytes) {
  reader_.Expect(name, bytes);
  places_.push_back(place);
}

absl::Status ByteStreamScatter::Read(absl::string_view data) {
  return reader_.Read(data, [this](size_t index, int64_t offset, absl::string_view part) {
    std::memcpy(places_[index] + offset, part.data(), part.size());
    return absl::OkStatus();
  });
}

}  // namespace ema
