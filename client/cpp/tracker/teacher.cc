#include "client/cpp/tracker/teacher.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <ranges>
#include <unordered_map>
#include <utility>

#include "client/cpp/capture/host_copy.h"
#include "common/base/status.h"

namespace ema {
namespace {

std::byte* MemoryOf(const Weight& weight) { return const_cast<std::byte*>(weight.data); }

absl::Status CheckFits(const Weight& weight, const TensorSpec& tensor) {
  const TensorSpec& own = weight.spec;
  const auto differs = [&](const char* what, const std::string& ours, const std::string& theirs) {
    return MismatchError(TensorText(own.name), what, ours, " in the teacher, and ", theirs,
                         " in the model");
  };
  if (!weight.problem.empty()) {
    return InvalidError(TensorText(own.name),
                        " of the teacher cannot be written: ", weight.problem);
  }
  if (own.part != tensor.part) {
    return WithAdvice(differs(" is ", PartText(own), PartText(tensor)),
                      "shard the teacher as the model is sharded");
  }
  if (own.shape != tensor.shape) {
    return differs(" has shape ", ShapeText(own.shape), ShapeText(tensor.shape));
  }
  if (own.dtype_name() == tensor.dtype_name() || (IsFloat(own.dtype) && IsFloat(tensor.dtype)) ||
      (IsComplex(own.dtype) && IsComplex(tensor.dtype))) {
    return absl::OkStatus();
  }
  return differs(" has dtype ", own.dtype_name(), tensor.dtype_name());
}

// Gives `tensor` the order in which `weight` has its elements in memory.
absl::Status TakeOrder(const Weight& weight, CastTensor& tensor) {
  const std::vector<int64_t>& shape = weight.spec.shape;
  if (weight.strides.empty() || IsRowMajor(shape, weight.strides)) return absl::OkStatus();
  std::vector<size_t> order(shape.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, std::greater(), [&](size_t i) { return weight.strides[i]; });
  std::vector<int64_t> in_memory;
  for (const size_t i : order) {
    const auto inner = shape.begin() + static_cast<ptrdiff_t>(i) + 1;
    tensor.shape.push_back(shape[i]);
    tensor.strides.push_back(std::reduce(inner, shape.end(), int64_t{1}, std::multiplies()));
    in_memory.push_back(weight.strides[i]);
  }
  if (IsRowMajor(tensor.shape, in_memory)) return absl::OkStatus();
  return InvalidError(TensorText(weight.spec.name), " of the teacher has holes or overlaps");
}

}  // namespace

absl::Status Teacher::Look() {
  const std::optional<uint64_t> before = std::exchange(arranged_for_, std::nullopt);
  EMA_ASSIGN_OR_RETURN(const bool changed, source_->Refresh(weights_));
  if (changed || before != model_.generation()) EMA_RETURN_IF_ERROR(Arrange());
  arranged_for_ = model_.generation();
  return absl::OkStatus();
}

void Teacher::Restart() {
  arranged_for_.reset();
  if (cast_) cast_->Forget();
}

absl::Status Teacher::Arrange() {
  const Manifest& manifest = model_.manifest();
  std::unordered_map<std::string, uint32_t> positions;
  for (uint32_t i = 0; i < manifest.size(); ++i) {
    for (std::string& name : manifest[i].names()) positions.emplace(std::move(name), i);
  }
  Targets moving;
  Targets constant;
  std::map<const std::byte*, uint32_t> written;
  for (size_t i = 0; i < weights_.size(); ++i) {
    const Weight& weight = weights_[i];
    const TensorSpec& own = weight.spec;
    const bool is_buffer = weight.role == Role::kBuffer || weight.role == Role::kExactBuffer;
    if (is_buffer && !options_.buffers) continue;
    const auto found = positions.find(own.name);
    if (found == positions.end()) {
      return MismatchError(TensorText(own.name), " is in the teacher, but not in the model");
    }
    const TensorSpec& source = manifest[found->second];
    if (source.rule == Rule::kIgnore) continue;
    EMA_RETURN_IF_ERROR(CheckFits(weight, source));
    if (own.elements() == 0) continue;
    if (const auto [first, is_new] = written.emplace(weight.data, found->second); !is_new) {
      if (first->second == found->second) continue;
      return MismatchError(TensorText(own.name), " is tied to ",
                           Quoted(manifest[first->second].name),
                           " in the teacher, but not in the model");
    }
    const bool is_averaged = source.rule == Rule::kAverage;
    CastTensor tensor{found->second,
                      is_averaged ? AverageDtype(source.dtype, shadow_) : source.dtype, own.dtype,
                      own.element_size(), own.elements()};
    EMA_RETURN_IF_ERROR(TakeOrder(weight, tensor));
    Targets& targets = IsPushed(source.rule) ? moving : constant;
    targets.bytes += tensor.bytes();
    targets.weights.push_back(i);
    targets.tensors.push_back(std::move(tensor));
  }
  moving_ = std::move(moving);
  constant_ = std::move(constant);
  const std::set<int> gpus = GpusOf(moving_);
  is_as_stored_ = gpus.empty() && std::ranges::all_of(moving_.tensors, [](const CastTensor& one) {
                    return one.dtype == one.stored && !one.is_reordered();
                  });
  if (cast_ && (cast_->tensors() != moving_.tensors ||
                !std::ranges::equal(gpus, std::views::keys(cast_->slot().gpus)))) {
    cast_.reset();
  }
  return absl::OkStatus();
}

absl::Status Teacher::CheckIsApart() const {
  std::set<const std::byte*> tracked;
  for (size_t i = 0; i < model_.manifest().size(); ++i) {
    if (model_.manifest()[i].rule != Rule::kIgnore) tracked.insert(model_.weight(i).data);
  }
  for (const Targets* targets : {&moving_, &constant_}) {
    for (const size_t index : targets->weights) {
      if (!tracked.contains(weights_[index].data)) continue;
      return InvalidError("the teacher's ", TensorText(weights_[index].spec.name),
                          " is a tracked one too; ignore_names leaves it out");
    }
  }
  return absl::OkStatus();
}

std::set<int> Teacher::GpusOf(const Targets& targets) const {
  std::set<int> gpus;
  for (const size_t index : targets.weights) gpus.insert(weights_[index].gpu);
  gpus.erase(kOnHost);
  return gpus;
}

absl::StatusOr<std::shared_ptr<Cast>> Teacher::GetCast() {
  if (cast_ && !cast_->is_spoilt()) return cast_;
  cast_.reset();
  absl::StatusOr<std::shared_ptr<Cast>> made =
      Cast::Create(options_.track, moving_.tensors, GpusOf(moving_));
  EMA_RETURN_IF_ERROR(
      WithContext(made.status(), "there is no room for the teacher's next weights"));
  return cast_ = *std::move(made);
}

absl::Status Teacher::WriteCast() { return Write(moving_, cast_->values(), &cast_->slot()); }

absl::Status Teacher::WriteMoving(TakeSome take) {
  EMA_ASSIGN_OR_RETURN(const CastValues values, CastValues::Take(moving_.tensors, take));
  return Write(moving_, values, nullptr);
}

absl::Status Teacher::WriteAll(TakeSome take, bool has_cast) {
  EMA_ASSIGN_OR_RETURN(const CastValues constants, CastValues::Take(constant_.tensors, take));
  EMA_RETURN_IF_ERROR(has_cast ? WriteCast() : WriteMoving(take));
  return Write(constant_, constants, nullptr);
}

absl::Status Teacher::Write(const Targets& targets, const CastValues& values, const Slot* pinned) {
  for (const int ordinal : GpusOf(targets)) {
    EMA_ASSIGN_OR_RETURN(const cuda::Gpu gpu, cuda::Gpu::Open(ordinal));
    EMA_ASSIGN_OR_RETURN(const cuda::Stream stream, source_->CurrentStream(ordinal));
    EMA_ASSIGN_OR_RETURN(const bool capturing, gpu.IsCapturing(stream));
    if (capturing) return InvalidError("a teacher cannot be written as part of a CUDA graph");
    for (size_t i = 0; i < targets.weights.size(); ++i) {
      const Weight& weight = weights_[targets.weights[i]];
      if (weight.gpu != ordinal) continue;
      EMA_RETURN_IF_ERROR(gpu.Copy(cuda::Direction::kToGpu, MemoryOf(weight), values.data[i],
                                   targets.tensors[i].bytes(), stream));
    }
    if (pinned != nullptr) {
      EMA_RETURN_IF_ERROR(gpu.Record(pinned->gpus.at(ordinal).filled, stream));
      continue;
    }
    EMA_ASSIGN_OR_RETURN(const cuda::Handle copied, gpu.NewEvent());
    EMA_RETURN_IF_ERROR(gpu.Finish(stream, copied));
  }
  std::vector<HostCopy> copies;
  for (size_t i = 0; i < targets.weights.size(); ++i) {
    const Weight& weight = weights_[targets.weights[i]];
    const int64_t bytes = weight.gpu == kOnHost ? targets.tensors[i].bytes() : 0;
    copies.push_back({values.data[i], bytes, MemoryOf(weight)});
  }
  return source_->NoteWritten(targets.weights, CopyOnHost(copies, options_.hashes, pool_));
}

}  // namespace ema
