#include "server/core/intake/streamed_weights.h"

#include <algorithm>
#include <cstring>

#include "common/base/status.h"

namespace ema {
namespace {

// Small enough to be still in the cache when it is blended.
constexpr int64_t kWindowBytes = int64_t{1} << 20;

}  // namespace

absl::StatusOr<StreamedWeights> StreamedWeights::For(Update& update) {
  StreamedWeights weights(update);
  for (const size_t i : update.layout().pushed) {
    const TensorSpec& tensor = update.layout().manifest[i];
    weights.reader_.Expect(tensor.name, tensor.bytes());
    weights.capacity_ += RoundUp(tensor.bytes(), kTensorAlignment);
  }
  if (!update.can_be_dropped()) {
    EMA_RETURN_IF_ERROR(update.placement().host->CheckRoom(weights.capacity_));
    weights.charge_ = update.placement().host->budget().Charge(weights.capacity_);
  } else {
    weights.capacity_ = std::min(kWindowBytes, weights.capacity_);
  }
  weights.window_ = std::make_unique_for_overwrite<std::byte[]>(weights.capacity_);
  return weights;
}

absl::Status StreamedWeights::Read(absl::string_view data) {
  return reader_.Read(data, [this](size_t index, int64_t offset, absl::string_view bytes) {
    return Append(update_.layout().pushed[index], offset, bytes);
  });
}

absl::StatusOr<std::span<const WeightsPart>> StreamedWeights::Finish() {
  EMA_RETURN_IF_ERROR(reader_.CheckComplete());
  return std::span<const WeightsPart>(parts_);
}

absl::Status StreamedWeights::Append(size_t tensor, int64_t offset, absl::string_view bytes) {
  const int64_t element_size = update_.layout().manifest[tensor].element_size();
  while (!bytes.empty()) {
    if (missing_ == 0) EMA_RETURN_IF_ERROR(OpenPart(tensor, offset / element_size));
    const int64_t count = std::min<int64_t>(missing_, std::ssize(bytes));
    std::memcpy(window_.get() + used_, bytes.data(), count);
    used_ += count;
    missing_ -= count;
    offset += count;
    bytes.remove_prefix(count);
  }
  return absl::OkStatus();
}

// Sets aside room for as many of the tensor's remaining elements as fit.
absl::Status StreamedWeights::OpenPart(size_t tensor, int64_t first) {
  const TensorSpec& spec = update_.layout().manifest[tensor];
  used_ = RoundUp(used_, kTensorAlignment);
  if (used_ + spec.element_size() > capacity_) {
    EMA_RETURN_IF_ERROR(update_.Apply(parts_));
    parts_.clear();
    used_ = 0;
  }
  const int64_t elements =
      std::min(spec.elements() - first, (capacity_ - used_) / spec.element_size());
  parts_.push_back({tensor, {window_.get() + used_, spec.element_size()}, first, elements});
  missing_ = elements * spec.element_size();
  return absl::OkStatus();
}

}  // namespace ema
