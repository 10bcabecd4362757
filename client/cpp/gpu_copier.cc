#include "client/cpp/gpu_copier.h"

#include <algorithm>
#include <cstring>
#include <memory>

#include "common/status.h"

namespace ema {
namespace {

// A comparison passes through this much host memory, and needs none on the GPU.
constexpr int64_t kCompareBytes = int64_t{8} << 20;

}  // namespace

absl::StatusOr<const GpuCopier::Lane*> GpuCopier::LaneOf(int ordinal) {
  if (!lanes_.contains(ordinal)) {
    EMA_ASSIGN_OR_RETURN(const cuda::Gpu gpu, cuda::Gpu::Open(ordinal));
    Lane lane{gpu};
    EMA_ASSIGN_OR_RETURN(lane.side_stream, gpu.NewStream());
    EMA_ASSIGN_OR_RETURN(lane.reached, gpu.NewEvent());
    lanes_.emplace(ordinal, std::move(lane));
  }
  return &lanes_.at(ordinal);
}

absl::StatusOr<bool> GpuCopier::IsCapturing() {
  for (const int ordinal : model_.gpus()) {
    EMA_ASSIGN_OR_RETURN(const Lane* lane, LaneOf(ordinal));
    EMA_ASSIGN_OR_RETURN(cuda::Stream current, model_.CurrentStream(ordinal));
    EMA_ASSIGN_OR_RETURN(const bool capturing, lane->gpu.IsCapturing(current));
    if (capturing) return true;
  }
  return false;
}

absl::Status GpuCopier::Start(const CapturePlan& plan, const Slot& slot) {
  for (const auto& [ordinal, part] : slot.gpus) EMA_RETURN_IF_ERROR(StartOn(ordinal, plan, slot));
  return absl::OkStatus();
}

absl::Status GpuCopier::StartOn(int ordinal, const CapturePlan& plan, const Slot& slot) {
  EMA_ASSIGN_OR_RETURN(const Lane* lane, LaneOf(ordinal));
  EMA_ASSIGN_OR_RETURN(cuda::Stream stream, model_.CurrentStream(ordinal));
  const cuda::Gpu& gpu = lane->gpu;
  const Slot::OnGpu& part = slot.gpus.at(ordinal);
  const auto queue = [&](Route::Kind kind) {
    const bool stays = kind == Route::Kind::kCopyOnGpu;
    for (const auto& [tensor, copy] : plan.gpu_copies) {
      if (copy.gpu != ordinal || copy.kind != kind) continue;
      EMA_RETURN_IF_ERROR(gpu.Copy(stays ? cuda::Direction::kOnGpu : cuda::Direction::kToHost,
                                   (stays ? part.data : slot.mapping.data()) + copy.offset,
                                   copy.from, copy.bytes, stream));
    }
    return absl::OkStatus();
  };

  // A push that was dropped may still be filling the slot.
  EMA_RETURN_IF_ERROR(gpu.MakeWait(stream, part.filled));
  EMA_RETURN_IF_ERROR(queue(Route::Kind::kCopyOnGpu));
  EMA_RETURN_IF_ERROR(queue(Route::Kind::kCopyToHost));
  if (plan.side_stream_gpus.contains(ordinal)) {
    EMA_RETURN_IF_ERROR(gpu.Record(lane->reached, stream));
    stream = lane->side_stream.get();
    EMA_RETURN_IF_ERROR(gpu.MakeWait(stream, lane->reached));
    EMA_RETURN_IF_ERROR(queue(Route::Kind::kLendToCopy));
  }
  return gpu.Record(part.filled, stream);
}

absl::Status GpuCopier::Fence(const CapturePlan& plan, const Slot& slot) {
  for (const int ordinal : plan.side_stream_gpus) {
    const Slot::OnGpu& part = slot.gpus.at(ordinal);
    EMA_ASSIGN_OR_RETURN(cuda::Stream current, model_.CurrentStream(ordinal));
    EMA_ASSIGN_OR_RETURN(const bool capturing, part.gpu.IsCapturing(current));
    // A graph cannot wait for an event from outside it.
    EMA_RETURN_IF_ERROR(capturing ? part.gpu.Wait(part.filled)
                                  : part.gpu.MakeWait(current, part.filled));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<size_t>> GpuCopier::Changed(const CapturePlan& plan,
                                                       const std::vector<size_t>& tensors,
                                                       const Slot& slot) {
  std::vector<size_t> changed;
  std::vector<std::byte> now;
  for (const size_t tensor : tensors) {
    const CapturePlan::GpuCopy& copy = plan.gpu_copies.at(tensor);
    const Slot::OnGpu& part = slot.gpus.at(copy.gpu);
    EMA_RETURN_IF_ERROR(part.gpu.Wait(part.filled));
    for (int64_t first = 0; first < copy.bytes; first += kCompareBytes) {
      const int64_t count = std::min(kCompareBytes, copy.bytes - first);
      now.resize(std::max<size_t>(now.size(), count));
      EMA_RETURN_IF_ERROR(CopyNow(copy.gpu, now.data(), copy.from + first, count));
      if (std::memcmp(now.data(), slot.mapping.data() + copy.offset + first, count) == 0) continue;
      changed.push_back(tensor);
      break;
    }
  }
  return changed;
}

absl::Status GpuCopier::Download(size_t tensor, std::byte* host) {
  const Weight& weight = model_.weight(tensor);
  return CopyNow(weight.gpu, host, weight.data, *model_.Extent(tensor));
}

absl::Status GpuCopier::CopyNow(int ordinal, std::byte* host, const std::byte* from,
                                int64_t bytes) {
  EMA_ASSIGN_OR_RETURN(const Lane* lane, LaneOf(ordinal));
  EMA_ASSIGN_OR_RETURN(cuda::Stream current, model_.CurrentStream(ordinal));
  EMA_RETURN_IF_ERROR(lane->gpu.Copy(cuda::Direction::kToHost, host, from, bytes, current));
  return lane->gpu.Finish(current, lane->reached);
}

}  // namespace ema
