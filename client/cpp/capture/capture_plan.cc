#include "client/cpp/capture/capture_plan.h"

#include <atomic>
#include <cstring>

#include "common/os/uncached_copy.h"

namespace ema {
namespace {

// Waking a second thread pays only for more than this.
constexpr int64_t kChunkElements = int64_t{1} << 19;

// Returns where `bytes` go in a part of the slot that so far has `size`.
int64_t Reserve(int64_t& size, int64_t bytes) {
  return std::exchange(size, size + RoundUp(bytes, kTensorAlignment));
}

// For CopyFinite. What is too large for a shadow only the daemon knows, so it checks float64.
uint64_t ExponentsOf(const TensorSpec& tensor) {
  if (tensor.rule == Rule::kMask || !CanAverage(tensor.dtype)) return 0;
  switch (ScalarDtype(tensor.dtype)) {
    case Dtype::kFloat16:
      return 0x7C007C007C007C00;
    case Dtype::kBFloat16:
      return 0x7F807F807F807F80;
    case Dtype::kFloat32:
      return 0x7F8000007F800000;
    default:
      return 0;
  }
}

}  // namespace

bool SameBytes(const StridedView& view, const Slice& slice, const std::byte* staged) {
  const int64_t offset = slice.first * view.element_size;
  const int64_t bytes = slice.count * view.element_size;
  if (view.strides.empty()) return std::memcmp(view.data + offset, staged + offset, bytes) == 0;
  std::vector<std::byte> gathered(bytes);
  Gather(view, slice.first, slice.count, gathered.data());
  return std::memcmp(gathered.data(), staged + offset, bytes) == 0;
}

CapturePlan::CapturePlan(const TrackedModel& model, absl::FunctionRef<Route(size_t)> route_of)
    : rule_changes(model.rule_changes()),
      slot_offsets(model.manifest().size()),
      chunks(kChunkElements),
      views_(model.manifest().size()),
      exponents_(model.manifest().size()) {
  for (size_t i = 0; i < model.manifest().size(); ++i) {
    const TensorSpec& tensor = model.manifest()[i];
    if (!IsPushed(tensor.rule)) continue;
    const Weight& weight = model.weight(i);
    const Route route = route_of(i);
    bytes += tensor.bytes();
    Place& place =
        places.emplace_back(Place{0, kOnHost, 0, tensor.element_size(), tensor.elements()});
    if (route.kind == Route::Kind::kSummed ||
        (route.kind == Route::Kind::kCopyToHost && weight.gpu == kOnHost)) {
      place.offset = slot_offsets[i] = Reserve(slot_size.host_bytes, tensor.bytes());
      staged.push_back(i);
      views_[i] = model.View(i);
      if (views_[i].strides.empty()) exponents_[i] = ExponentsOf(tensor);
      place.is_checked = exponents_[i] != 0;
      chunks.Add(i, tensor.elements());
      continue;
    }
    if (!weight.strides.empty()) place.shape = tensor.shape;
    place.strides = weight.strides;
    if (route.kind == Route::Kind::kLend || route.kind == Route::Kind::kLendToCopy) {
      lent.push_back(i);
      lent_bytes += tensor.bytes();
    }
    // Even with nothing to copy, the slot tells when the GPU has reached the push.
    if (weight.gpu != kOnHost) slot_size.gpu_bytes.try_emplace(weight.gpu, 0);
    if (route.kind == Route::Kind::kLend) {
      place.region_id = route.region->id;
      place.offset = route.offset;
      if (weight.gpu == kOnHost) place.lent = weight.data;
      lent_regions.insert(route.region);
    } else {
      AddGpuCopy(model, i, route.kind, place);
    }
  }
}

void CapturePlan::AddGpuCopy(const TrackedModel& model, size_t tensor, Route::Kind kind,
                             Place& place) {
  const Weight& weight = model.weight(tensor);
  const int64_t extent = *model.Extent(tensor);
  if (kind == Route::Kind::kCopyOnGpu) {
    place.gpu = weight.gpu;
    place.offset = Reserve(slot_size.gpu_bytes[weight.gpu], extent);
  } else if (kind == Route::Kind::kLendToCopy) {
    place.is_aside = true;
    place.offset = Reserve(slot_size.aside_bytes, extent);
    side_stream_gpus.insert(weight.gpu);
  } else {
    place.offset = Reserve(slot_size.host_bytes, extent);
    slot_size.page_locked = true;
  }
  gpu_copies.emplace(tensor, GpuCopy{weight.gpu, kind, weight.data, extent, place.offset});
}

bool CapturePlan::Stage(const Slot& slot, ThreadPool& pool) const {
  constexpr size_t kSlicesAhead = 2;
  const auto copy = UncachedCopyIsFaster() ? CopyFiniteUncached : CopyFinite;
  std::atomic<bool> all_finite = true;
  pool.ParallelFor(chunks.size(), [&](size_t chunk) {
    const std::span<const Slice> slices = chunks[chunk];
    for (size_t i = 0; i < slices.size(); ++i) {
      if (i + kSlicesAhead < slices.size()) {
        const Slice& later = slices[i + kSlicesAhead];
        PrefetchForGather(views_[later.tensor], later.first, later.count);
      }
      const Slice& slice = slices[i];
      const StridedView& view = views_[slice.tensor];
      const int64_t offset = slice.first * view.element_size;
      std::byte* out = slot.mapping.data() + slot_offsets[slice.tensor] + offset;
      if (!view.strides.empty()) {
        Gather(view, slice.first, slice.count, out);
      } else if (!copy(view.data + offset, slice.count * view.element_size, out,
                       exponents_[slice.tensor])) {
        all_finite = false;
      }
    }
    FinishUncachedCopies();
  });
  return all_finite;
}

std::vector<StreamedTensor> CapturePlan::Data(const Slot& slot) const {
  std::vector<StreamedTensor> data;
  data.reserve(places.size());
  for (const Place& place : places) {
    const bool in_slot = place.region_id == 0 && place.gpu == kOnHost;
    const Staging& staging = place.is_aside ? *slot.aside : slot;
    data.push_back({{in_slot ? staging.mapping.data() + place.offset : place.lent,
                     place.element_size, place.shape, place.strides},
                    place.elements});
  }
  return data;
}

bool CapturePlan::CanCompare(const TrackedModel& model, size_t tensor) const {
  const Weight& weight = model.weight(tensor);
  const auto copy = gpu_copies.find(tensor);
  if (copy == gpu_copies.end()) return weight.gpu == kOnHost;
  return weight.data == copy->second.from && model.Extent(tensor) == copy->second.bytes;
}

std::vector<size_t> CapturePlan::Changed(const TrackedModel& model,
                                         const std::vector<size_t>& tensors, const Slot& slot,
                                         ThreadPool& pool) const {
  Chunks compared(kChunkElements);
  for (const size_t tensor : tensors) compared.Add(tensor, model.manifest()[tensor].elements());
  std::vector<std::atomic<bool>> differs(model.manifest().size());
  pool.ParallelFor(compared.size(), [&](size_t chunk) {
    for (const Slice& slice : compared[chunk]) {
      const std::byte* copy = slot.mapping.data() + slot_offsets[slice.tensor];
      if (!SameBytes(model.View(slice.tensor), slice, copy)) differs[slice.tensor] = true;
    }
  });
  std::vector<size_t> changed = tensors;
  std::erase_if(changed, [&](size_t tensor) { return !differs[tensor]; });
  return changed;
}

}  // namespace ema
