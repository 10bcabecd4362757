#include "server/compute/cuda/work_table.h"

namespace ema {
namespace {

using gpu_kernel::Action;
using gpu_kernel::Axis;
using gpu_kernel::Scalar;

static_assert(static_cast<int>(Action::kCopy) == static_cast<int>(BlendInput::Action::kCopy) &&
              static_cast<int>(Action::kAverage) == static_cast<int>(BlendInput::Action::kAverage));

Scalar ScalarOf(Dtype dtype) {
  switch (dtype) {
    case Dtype::kFloat64:
      return Scalar::kFloat64;
    case Dtype::kFloat32:
      return Scalar::kFloat32;
    case Dtype::kFloat16:
      return Scalar::kFloat16;
    case Dtype::kBFloat16:
      return Scalar::kBFloat16;
    default:
      return Scalar::kByte;
  }
}

// The type in which the kernel moves an input: its own, or else the widest that keeps it aligned.
Dtype UnitOf(const BlendInput& input) {
  if (input.action != BlendInput::Action::kCopy) return ScalarDtype(input.dtype);
  const uintptr_t places =
      reinterpret_cast<uintptr_t>(input.weights.data) | input.weights.element_size | input.offset;
  for (const Dtype unit : {Dtype::kFloat64, Dtype::kFloat32, Dtype::kFloat16}) {
    if (places % DtypeSize(unit) == 0) return unit;
  }
  return Dtype::kUInt8;
}

// Innermost first, with neighbours merged where they can be. None if the scalars are contiguous.
std::vector<Axis> AxesOf(const StridedView& view, int64_t scalars_per_element) {
  if (view.strides.empty()) return {};
  std::vector<Axis> axes;
  const auto add = [&](Axis axis) {
    if (axis.size == 1) return;
    if (axes.empty() || axes.back().size * axes.back().stride != axis.stride) {
      return axes.push_back(axis);
    }
    axes.back().size *= axis.size;
  };
  add({scalars_per_element, 1});
  for (size_t i = view.shape.size(); i-- > 0;) {
    if (view.shape[i] != 1) add({view.shape[i], view.strides[i] * scalars_per_element});
  }
  if (axes.size() == 1 && axes.front().stride == 1) axes.clear();
  return axes;
}

}  // namespace

void WorkTable::AddBlend(const BlendInput& input, Dtype shadow, size_t tag) {
  if (input.elements == 0) return;
  const Dtype unit = UnitOf(input);
  const int64_t scalars_per_element = input.weights.element_size / DtypeSize(unit);
  const std::vector<Axis> own = AxesOf(input.weights, scalars_per_element);
  Add({.data = input.weights.data,
       .offset = input.offset,
       .count = input.elements * scalars_per_element,
       .first_axis = static_cast<uint32_t>(axes.size()),
       .axes = static_cast<uint8_t>(own.size()),
       .scalar = ScalarOf(unit),
       .target = ScalarOf(input.action == BlendInput::Action::kAverage ? shadow : unit),
       .action = static_cast<Action>(input.action)},
      tag);
  axes.insert(axes.end(), own.begin(), own.end());
}

void WorkTable::AddCast(const std::byte* from, Dtype from_dtype, int64_t offset, Dtype to_dtype,
                        int64_t count, size_t tag) {
  Add({.data = from,
       .offset = offset,
       .count = count,
       .scalar = ScalarOf(from_dtype),
       .target = ScalarOf(to_dtype)},
      tag);
}

void WorkTable::Add(gpu_kernel::Segment segment, size_t tag) {
  if (segment.count == 0) return;
  segment.first_tile = tiles;
  const uintptr_t starts = reinterpret_cast<uintptr_t>(segment.data) | segment.offset;
  segment.aligned = segment.axes == 0 && starts % gpu_kernel::kWidestLoad == 0;
  tiles += (segment.count + gpu_kernel::kTile - 1) / gpu_kernel::kTile;
  const int64_t begun = (tiles + gpu_kernel::kStretchTiles - 1) / gpu_kernel::kStretchTiles;
  stretches.pop_back();
  stretches.resize(begun + 1, static_cast<uint32_t>(segments.size()));
  segments.push_back(segment);
  tags.push_back(tag);
}

}  // namespace ema
