#include "client/cpp/capture/sampler.h"

#include <algorithm>
#include <map>

#include "common/base/hash.h"
#include "common/base/status.h"

namespace ema {

bool Stretch::CanBeOf(const TrackedModel& model, size_t tensor) {
  return !model.weight(tensor).mirrored && model.Extent(tensor) == model.manifest()[tensor].bytes();
}

Stretch Stretch::Of(const TrackedModel& model, size_t tensor, int64_t offset, int64_t bytes) {
  const Weight& weight = model.weight(tensor);
  return {tensor, weight.data + offset, std::min(bytes, model.manifest()[tensor].bytes() - offset),
          weight.gpu};
}

absl::Status Sampler::Reserve(const std::vector<Stretch>& stretches) {
  SlotSize size{.page_locked = true};
  if (slot_) size.gpu_bytes = slot_->size.gpu_bytes;
  for (const Stretch& stretch : stretches) {
    if (stretch.gpu == kOnHost) continue;
    size.gpu_bytes.try_emplace(stretch.gpu, 0);
    size.host_bytes += stretch.bytes;
  }
  // It never shrinks, since freeing page-locked memory may wait for the GPU.
  if (slot_) size.host_bytes = std::max(size.host_bytes, slot_->size.host_bytes);
  if (size.gpu_bytes.empty() || (slot_ && slot_->size == size)) return absl::OkStatus();
  EMA_ASSIGN_OR_RETURN(slot_, Slot::Create(size));
  return absl::OkStatus();
}

absl::Status Sampler::Start(const std::vector<Stretch>& stretches) {
  EMA_RETURN_IF_ERROR(Reserve(stretches));
  unhashed_.clear();
  hashes_.assign(stretches.size(), 0);
  std::map<int, cuda::Stream> streams;
  std::byte* next = slot_ ? slot_->mapping.data() : nullptr;
  for (size_t i = 0; i < stretches.size(); ++i) {
    const auto& [tensor, data, bytes, gpu] = stretches[i];
    if (gpu == kOnHost) {
      hashes_[i] = XXH3_64bits(data, bytes);
      continue;
    }
    const Slot::OnGpu& part = slot_->gpus.at(gpu);
    if (!streams.contains(gpu)) {
      EMA_ASSIGN_OR_RETURN(streams[gpu], model_.CurrentStream(gpu));
      EMA_RETURN_IF_ERROR(part.gpu.MakeWait(streams[gpu], part.filled));
    }
    EMA_RETURN_IF_ERROR(part.gpu.Copy(cuda::Direction::kToHost, next, data, bytes, streams[gpu]));
    unhashed_.push_back({i, next, bytes});
    next += bytes;
  }
  for (const auto& [gpu, stream] : streams) {
    const Slot::OnGpu& part = slot_->gpus.at(gpu);
    EMA_RETURN_IF_ERROR(part.gpu.Record(part.filled, stream));
  }
  return absl::OkStatus();
}

const std::vector<uint64_t>& Sampler::Hashes() {
  for (const auto& [position, data, bytes] : unhashed_)
    hashes_[position] = XXH3_64bits(data, bytes);
  unhashed_.clear();
  return hashes_;
}

}  // namespace ema
