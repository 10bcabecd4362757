#include "client/cpp/capture/gpu_copier.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "common/base/status.h"

namespace ema {
namespace {

// A comparison passes through this much host memory, and needs none on the GPU.
constexpr int64_t kCompareBytes = int64_t{8} << 20;

}  // namespace

absl::StatusOr<GpuCopier::Lane*> GpuCopier::LaneOf(int ordinal) {
  if (!lanes_.contains(ordinal)) {
    EMA_ASSIGN_OR_RETURN(const cuda::Gpu gpu, cuda::Gpu::Open(ordinal));
    Lane lane{gpu};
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

absl::StatusOr<std::vector<SideStream::Issued>> GpuCopier::Start(
    const CapturePlan& plan, const std::shared_ptr<const Slot>& slot,
    const SideStream::Permit* permit) {
  std::vector<SideStream::Issued> side_copies;
  for (const auto& [ordinal, part] : slot->gpus) {
    EMA_ASSIGN_OR_RETURN(cuda::Stream current, model_.CurrentStream(ordinal));
    EMA_RETURN_IF_ERROR(CopyOnStream(ordinal, plan, *slot, current));
    if (plan.side_stream_gpus.contains(ordinal)) {
      EMA_ASSIGN_OR_RETURN(side_copies.emplace_back(),
                           CopyAside(ordinal, plan, slot, *permit, current));
    } else {
      EMA_RETURN_IF_ERROR(part.gpu.Record(part.filled, current));
    }
  }
  return side_copies;
}

absl::Status GpuCopier::CopyOnStream(int ordinal, const CapturePlan& plan, const Slot& slot,
                                     cuda::Stream stream) {
  const Slot::OnGpu& part = slot.gpus.at(ordinal);
  // A push that was dropped may still be filling the slot.
  EMA_RETURN_IF_ERROR(part.gpu.MakeWait(stream, part.filled));
  for (const Route::Kind kind : {Route::Kind::kCopyOnGpu, Route::Kind::kCopyToHost}) {
    const bool stays = kind == Route::Kind::kCopyOnGpu;
    for (const auto& [tensor, copy] : plan.gpu_copies) {
      if (copy.gpu != ordinal || copy.kind != kind) continue;
      EMA_RETURN_IF_ERROR(part.gpu.Copy(stays ? cuda::Direction::kOnGpu : cuda::Direction::kToHost,
                                        (stays ? part.data : slot.mapping.data()) + copy.offset,
                                        copy.from, copy.bytes, stream));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<SideStream::Issued> GpuCopier::CopyAside(int ordinal, const CapturePlan& plan,
                                                        const std::shared_ptr<const Slot>& slot,
                                                        const SideStream::Permit& permit,
                                                        cuda::Stream after) {
  EMA_ASSIGN_OR_RETURN(Lane * lane, LaneOf(ordinal));
  if (!lane->side_stream) {
    EMA_ASSIGN_OR_RETURN(cuda::Handle stream, lane->gpu.NewStream());
    lane->side_stream = std::make_unique<SideStream>(lane->gpu, std::move(stream));
  }
  SideStream::Transfer transfer{
      .done = slot->gpus.at(ordinal).filled, .owner = slot, .permitted = permit.decision()};
  for (const auto& [tensor, copy] : plan.gpu_copies) {
    if (copy.gpu != ordinal || copy.kind != Route::Kind::kLendToCopy) continue;
    transfer.spans.push_back({slot->aside->mapping.data() + copy.offset, copy.from, copy.bytes});
  }
  return lane->side_stream->Start(std::move(transfer), after);
}

void GpuCopier::Flush() {
  for (const auto& [ordinal, lane] : lanes_) {
    if (lane.side_stream) lane.side_stream->Flush();
  }
}

absl::Status GpuCopier::Fence(const CapturePlan& plan, const Slot& slot) {
  Flush();  // Or the events would not be recorded yet, and a wait for one would be for nothing.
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
