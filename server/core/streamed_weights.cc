#include "server/core/streamed_weights.h"

#include <algorithm>
#include <cstring>

#include "common/status.h"

namespace ema {
namespace {

// Small enough to be still in the cache when it is blended.
constexpr int64_t kWindowBytes = int64_t{1} << 20;

}  // namespace

StreamedWeights::StreamedWeights(Update& update) : update_(update) {
  for (const size_t i : update.layout().pushed) {
    const TensorSpec& tensor = update.layout().manifest[i];
    reader_.Expect(tensor.name, tensor.bytes());
    capacity_ = std::min(kWindowBytes, capacity_ + RoundUp(tensor.bytes(), kTensorAlignment));
  }
  window_ = std::make_unique_for_overwrite<std::byte[]>(capacity_);
}

absl::Status StreamedWeights::Read(absl::string_view data) {
  return reader_.Read(data, [this](size_t index, int64_t offset, absl::string_view bytes) {
    Append(update_.layout().pushed[index], offset, bytes);
    return absl::OkStatus();
  });
}

absl::Status StreamedWeights::Finish() {
  EMA_RETURN_IF_ERROR(reader_.CheckComplete());
  Flush();
  return absl::OkStatus();
}

void StreamedWeights::Append(size_t tensor, int64_t offset, absl::string_view bytes) {
  const int64_t element_size = update_.layout().manifest[tensor].element_size();
  while (!bytes.empty()) {
    if (missing_ == 0) OpenPart(tensor, offset / element_size);
    const int64_t count = std::min<int64_t>(missing_, std::ssize(bytes));
    std::memcpy(window_.get() + used_, bytes.data(), count);
    used_ += count;
    missing_ -= count;
    offset += count;
    bytes.remove_prefix(count);
  }
}

// Sets aside room for as many of the tensor's remaining elements as fit.
void StreamedWeights::OpenPart(size_t tensor, int64_t first) {
  const TensorSpec& spec = update_.layout().manifest[tensor];
  used_ = RoundUp(used_, kTensorAlignment);
  if (used_ + spec.element_size() > capacity_) Flush();
  const int64_t elements =
      std::min(spec.elements() - first, (capacity_ - used_) / spec.element_size());
  parts_.push_back({tensor, {window_.get() + used_, spec.element_size()}, first, elements});
  missing_ = elements * spec.element_size();
}

void StreamedWeights::Flush() {
  update_.Apply(parts_);
  parts_.clear();
  used_ = 0;
}

}  // namespace ema
