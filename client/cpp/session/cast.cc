#include "client/cpp/session/cast.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

#include "common/base/status.h"
#include "common/tensor/strided.h"

namespace ema {
namespace {

void Reorder(const CastTensor& tensor, const std::byte* row_major, std::byte* out) {
  Gather({row_major, tensor.element_size, tensor.shape, tensor.strides}, 0, tensor.elements, out);
}

// What a snapshot is cast to. That leaves complex numbers as they are.
std::optional<Dtype> DtypeToAskFor(const CastTensor& tensor) {
  const bool is_cast = IsFloat(tensor.dtype) && tensor.dtype != tensor.stored;
  return is_cast ? std::optional(tensor.dtype) : std::nullopt;
}

template <class From, class To>
void Convert(const std::byte* from, int64_t count, std::byte* to) {
  std::transform(reinterpret_cast<const From*>(from), reinterpret_cast<const From*>(from) + count,
                 reinterpret_cast<To*>(to), [](From value) { return static_cast<To>(value); });
}

// Gives `values` the one at `index`, from what was served for it.
absl::Status Adopt(const CastTensor& tensor, const SnapshotTensor& served, size_t index,
                   CastValues& values) {
  const bool is_other_complex = IsComplex(served.spec.dtype) && served.spec.dtype != tensor.dtype;
  if (served.spec.rule == Rule::kIgnore || served.spec.elements() != tensor.elements ||
      (served.spec.dtype != tensor.dtype && !is_other_complex)) {
    return MismatchError(TensorText(served.spec.name), " is not what the teacher has asked for");
  }
  const std::byte*& data = values.data[index] = served.data;
  std::shared_ptr<const Mapping>& memory = values.memory[index] = served.memory;
  const auto rewrite = [&](const auto& write) -> absl::Status {
    EMA_ASSIGN_OR_RETURN(Mapping own, Mapping::Anonymous(tensor.bytes()));
    write(own.data());
    memory = std::make_shared<const Mapping>(std::move(own));
    data = memory->data();
    return absl::OkStatus();
  };
  if (is_other_complex) {
    const auto convert =
        tensor.dtype == Dtype::kComplex64 ? Convert<double, float> : Convert<float, double>;
    EMA_RETURN_IF_ERROR(rewrite([&](std::byte* to) { convert(data, 2 * tensor.elements, to); }));
  }
  if (!tensor.is_reordered()) return absl::OkStatus();
  return rewrite([&](std::byte* to) { Reorder(tensor, data, to); });
}

}  // namespace

absl::StatusOr<CastValues> CastValues::Take(const std::vector<CastTensor>& tensors, TakeSome take) {
  std::map<std::optional<Dtype>, std::multimap<uint32_t, size_t>> groups;
  for (size_t i = 0; i < tensors.size(); ++i) {
    groups[DtypeToAskFor(tensors[i])].emplace(tensors[i].position, i);
  }
  CastValues values;
  values.data.resize(tensors.size());
  values.memory.resize(tensors.size());
  for (const auto& [dtype, group] : groups) {
    std::vector<uint32_t> positions;
    for (const auto& [position, index] : group) {
      if (positions.empty() || positions.back() != position) positions.push_back(position);
    }
    EMA_ASSIGN_OR_RETURN(const Snapshot snapshot, take(dtype, positions));
    for (const auto& [position, index] : group) {
      const size_t place = snapshot.tensors.size() == positions.size()
                               ? std::ranges::lower_bound(positions, position) - positions.begin()
                               : position;
      if (place >= snapshot.tensors.size()) return absl::InternalError("a snapshot lacks tensors");
      const CastTensor& tensor = tensors[index];
      const SnapshotTensor& served = snapshot.tensors[place];
      if (!dtype && IsFloat(tensor.dtype) && served.spec.dtype != tensor.dtype) {
        // The daemon has yet to hear that it has thawed. That group comes later.
        groups[tensor.dtype].emplace(position, index);
        continue;
      }
      EMA_RETURN_IF_ERROR(Adopt(tensor, served, index, values));
    }
  }
  return values;
}

absl::StatusOr<std::shared_ptr<Cast>> Cast::Create(std::string track,
                                                   std::vector<CastTensor> tensors,
                                                   const std::set<int>& gpus) {
  std::shared_ptr<Cast> cast(new Cast());
  SlotSize size{.page_locked = !gpus.empty()};
  for (const int gpu : gpus) size.gpu_bytes[gpu] = 0;
  for (const CastTensor& tensor : tensors) {
    cast->offsets_.push_back(size.host_bytes);
    size.host_bytes += RoundUp(tensor.bytes(), kTensorAlignment);
  }
  cast->track_ = std::move(track);
  cast->tensors_ = std::move(tensors);
  EMA_ASSIGN_OR_RETURN(cast->slot_, Slot::Create(size));
  return cast;
}

CastValues Cast::values() const {
  CastValues values;
  for (size_t i = 0; i < tensors_.size(); ++i) values.data.push_back(data(i));
  return values;
}

void Cast::NoteMade(int64_t step) {
  std::vector<std::byte> row_major;
  for (size_t i = 0; i < tensors_.size(); ++i) {
    if (!tensors_[i].is_reordered()) continue;
    row_major.assign(data(i), data(i) + tensors_[i].bytes());
    Reorder(tensors_[i], row_major.data(), data(i));
  }
  step_ = step;
}

absl::Status Cast::Take(int64_t step, TakeSome take) {
  Forget();
  EMA_ASSIGN_OR_RETURN(const CastValues taken, CastValues::Take(tensors_, take));
  EMA_RETURN_IF_ERROR(slot_->AwaitFilled());
  for (size_t i = 0; i < tensors_.size(); ++i) {
    std::memcpy(data(i), taken.data[i], tensors_[i].bytes());
  }
  step_ = step;
  return absl::OkStatus();
}

}  // namespace ema
