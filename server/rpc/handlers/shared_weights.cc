#include "server/rpc/handlers/shared_weights.h"

#include <algorithm>

#include "common/base/status.h"
#include "common/protocol/wire/wire.h"
#include "server/core/intake/borrow.h"

namespace ema {
namespace {

absl::StatusOr<const Region*> KeepMapped(SharedWeights& weights, const Connection& connection,
                                         uint64_t region_id) {
  std::shared_ptr<const Region>& region = weights.regions[region_id];
  if (!region) {
    EMA_ASSIGN_OR_RETURN(region, connection.FindRegion(region_id));
  }
  return region.get();
}

absl::StatusOr<std::byte*> CheckedAddress(const Region& region, uint64_t offset, int64_t bytes,
                                          int64_t alignment) {
  const uint64_t size = region.size;
  if (offset > size || static_cast<uint64_t>(bytes) > size - offset) {
    return InvalidError(bytes, " bytes at offset ", offset, " run past the region's ", size);
  }
  if (offset % alignment != 0) {
    return InvalidError("offset ", offset, " is not a multiple of ", alignment);
  }
  return region.memory.get() + offset;
}

absl::StatusOr<StridedView> Locate(const v1::TensorLocation& location, const TensorSpec& tensor,
                                   const Region& region, const GpuDevice* gpu) {
  if (region.gpu != nullptr && region.gpu != gpu) {
    return InvalidError("its region was offered to ", region.gpu->name(),
                        ", and the shadow is not there");
  }
  StridedView view{nullptr, tensor.element_size(), tensor.shape,
                   std::span(location.strides().data(), location.strides().size())};
  int64_t bytes = tensor.bytes();
  if (!view.strides.empty()) {
    if (view.strides.size() != view.shape.size()) {
      return InvalidError("it has ", view.strides.size(), " strides for the shape ",
                          ShapeText(tensor.shape));
    }
    const std::optional<int64_t> extent = StridedExtent(view);
    if (!extent) return InvalidError("its strides are negative or overflow");
    bytes = *extent;
  }
  const int64_t alignment = std::max<int64_t>(DtypeSize(ScalarDtype(tensor.dtype)), 1);
  EMA_ASSIGN_OR_RETURN(view.data, CheckedAddress(region, location.offset(), bytes, alignment));
  return view;
}

absl::StatusOr<CastTarget> Locate(const v1::Cast::Tensor& wanted, size_t track,
                                  const Layout& layout, const Region& region) {
  const int64_t index = wanted.tensor();
  if (index < 0 || index >= std::ssize(layout.manifest) || !IsPushed(layout.manifest[index].rule)) {
    return InvalidError("tensor ", index, " is none that a push carries");
  }
  TensorSpec cast = layout.manifest[index];
  if (CanAverage(cast.dtype)) {
    EMA_ASSIGN_OR_RETURN(const Dtype dtype, FromWire(wanted.dtype()));
    if (!CanAverage(dtype) || IsComplex(dtype) != IsComplex(cast.dtype)) {
      return InvalidError(TensorText(cast.name), " cannot become ", DtypeName(dtype));
    }
    cast.dtype = dtype;
  }
  EMA_ASSIGN_OR_RETURN(std::byte* const to,
                       CheckedAddress(region, wanted.offset(), cast.bytes(), kTensorAlignment));
  return CastTarget{track, static_cast<size_t>(index), cast.dtype, to};
}

}  // namespace

absl::StatusOr<SharedWeights> ResolveSharedWeights(const v1::SharedWeights& message,
                                                   const Layout& layout, const GpuDevice* gpu,
                                                   const Connection& connection) {
  if (message.tensors_size() != std::ssize(layout.pushed)) {
    return InvalidError("the push locates ", message.tensors_size(), " tensors, but must carry ",
                        layout.pushed.size());
  }
  SharedWeights weights;
  weights.parts.reserve(layout.pushed.size());
  for (const v1::TensorLocation& location : message.tensors()) {
    const size_t index = layout.pushed[weights.parts.size()];
    const TensorSpec& tensor = layout.manifest[index];
    const absl::StatusOr<const Region*> region =
        KeepMapped(weights, connection, location.region_id());
    const absl::StatusOr<StridedView> view =
        region.ok() ? Locate(location, tensor, **region, gpu) : region.status();
    if (!view.ok()) return WithContext(view.status(), TensorText(tensor.name));
    const bool on_gpu = (*region)->gpu != nullptr;
    weights.parts.push_back({index, *view, 0, tensor.elements(), on_gpu, location.checked()});
    weights.any_on_gpu |= on_gpu;
  }
  if (message.has_commit()) {
    const v1::CommitWord& commit = message.commit();
    EMA_ASSIGN_OR_RETURN(const Region* region, KeepMapped(weights, connection, commit.region_id()));
    if (!region->writable) return InvalidError("the commit word's region is not writable");
    const absl::StatusOr<std::byte*> address =
        CheckedAddress(*region, commit.offset(), Borrow::kWordBytes, Borrow::kWordBytes);
    if (!address.ok()) return WithContext(address.status(), "the commit word");
    weights.commit_word = *address;
  }
  return weights;
}

absl::Status ResolveCasts(const v1::SharedWeights& message, const Layout& layout,
                          const std::vector<TrackSpec>& tracks, const Connection& connection,
                          SharedWeights& weights) {
  for (const v1::Cast& cast : message.casts()) {
    EMA_ASSIGN_OR_RETURN(const size_t track, FindTrack(tracks, cast.track()));
    EMA_ASSIGN_OR_RETURN(const Region* region, KeepMapped(weights, connection, cast.region_id()));
    if (!region->writable) return InvalidError("its region is not writable");
    for (const v1::Cast::Tensor& tensor : cast.tensors()) {
      EMA_ASSIGN_OR_RETURN(weights.casts.emplace_back(), Locate(tensor, track, layout, *region));
    }
  }
  return absl::OkStatus();
}

}  // namespace ema
