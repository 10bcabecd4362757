// Tracks a torch::nn::Module. It is a header so that it compiles against the LibTorch of the
// program that uses it; the client library itself does not link LibTorch.

#ifndef EMA_CLIENT_CPP_EMA_TORCH_H_
#define EMA_CLIENT_CPP_EMA_TORCH_H_

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>
#include <torch/types.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <memory>
#include <string>
#include <unordered_set>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "common/base/status.h"
#include "common/tensor/strided.h"
#include "ema/tracker.h"

namespace ema {
namespace torch_internal {

struct Named {
  std::string name;
  torch::Tensor tensor;
  Role role;

  TensorSpec spec() const {
    TensorSpec result{.name = name, .shape = tensor.sizes().vec()};
    result.SetDtype(std::string(c10::getDtypeNames(tensor.scalar_type()).first),
                    tensor.element_size());
    return result;
  }
};

inline std::vector<Named> StateOf(const torch::nn::Module& module) {
  std::vector<Named> state;
  for (const auto& item : module.named_parameters()) {
    const bool trained = item.value().requires_grad();
    state.push_back({item.key(), item.value(), trained ? Role::kTrainable : Role::kFrozen});
  }
  for (const auto& item : module.named_buffers()) {
    state.push_back({item.key(), item.value(), Role::kBuffer});
  }
  return state;
}

// LibTorch's exceptions stop here.
inline absl::Status Catching(absl::FunctionRef<absl::Status()> code) {
  try {
    return code();
  } catch (const c10::Error& error) {
    return absl::InternalError(error.what_without_backtrace());
  }
}

class ModuleSource final : public WeightSource {
 public:
  ModuleSource(const torch::nn::Module& module,
               std::vector<const torch::optim::Optimizer*> optimizers)
      : module_(module), optimizers_(std::move(optimizers)) {}

  absl::StatusOr<bool> Refresh(std::vector<Weight>& weights) override {
    std::vector<Weight> now;
    EMA_RETURN_IF_ERROR(Catching([&] {
      std::unordered_set<const void*> optimized;
      for (const torch::optim::Optimizer* optimizer : optimizers_) {
        for (const auto& group : optimizer->param_groups()) {
          for (const torch::Tensor& one : group.params()) {
            optimized.insert(one.unsafeGetTensorImpl());
          }
        }
      }
      state_ = StateOf(module_);
      auto old_mirrors = std::exchange(mirrors_, {});
      for (const Named& named : state_) {
        now.push_back(Describe(named, old_mirrors));
        now.back().fenced = optimized.contains(named.tensor.unsafeGetTensorImpl());
      }
      return absl::OkStatus();
    }));
    const bool same = std::equal(now.begin(), now.end(), weights.begin(), weights.end(),
                                 [](const Weight& a, const Weight& b) {
                                   return a.spec.name == b.spec.name && a.data == b.data &&
                                          a.role == b.role && a.fenced == b.fenced &&
                                          a.strides == b.strides &&
                                          CheckSameType(a.spec, b.spec).ok();
                                 });
    if (!same) weights = std::move(now);
    return !same;
  }

  absl::StatusOr<std::vector<Stamp>> Stamps(const std::vector<size_t>& indices) override {
    std::vector<Stamp> stamps;
    EMA_RETURN_IF_ERROR(Catching([&] {
      for (const size_t index : indices) {
        const torch::Tensor& tensor = state_[index].tensor;
        stamps.push_back({reinterpret_cast<uintptr_t>(tensor.const_data_ptr()),
                          tensor.is_inference() ? 0 : tensor._version()});
      }
      return absl::OkStatus();
    }));
    return stamps;
  }

  absl::Status UpdateMirrors(const std::vector<size_t>& indices) override {
    return Catching([&] {
      const c10::InferenceMode any_tensor;
      for (const size_t index : indices) {
        const auto mirror = mirrors_.find(state_[index].tensor.unsafeGetTensorImpl());
        if (mirror != mirrors_.end()) mirror->second.copy_(state_[index].tensor);
      }
      return absl::OkStatus();
    });
  }

  absl::Status NoteWritten(const std::vector<size_t>& indices,
                           const std::vector<uint64_t>& /*hashes*/) override {
    return Catching([&] {
      const c10::InferenceMode any_tensor;
      for (const size_t index : indices) {
        const torch::Tensor& tensor = state_[index].tensor;
        const auto mirror = mirrors_.find(tensor.unsafeGetTensorImpl());
        if (mirror != mirrors_.end()) tensor.copy_(mirror->second);
        if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
      }
      return absl::OkStatus();
    });
  }

  // The storage object stays and only its memory changes, so every alias follows.
  absl::Status MoveToShared(const std::vector<size_t>& indices, Allocate allocate) override {
    std::vector<c10::Storage> storages;
    std::vector<int64_t> sizes;
    std::unordered_set<const void*> seen;
    for (const size_t index : indices) {
      const c10::Storage& storage = state_[index].tensor.storage();
      const bool ordinary =
          storage.resizable() && storage.allocator() == c10::GetCPUAllocator() && !IsLent(storage);
      if (!ordinary || !seen.insert(storage.unsafeGetStorageImpl()).second) continue;
      storages.push_back(storage);
      sizes.push_back(static_cast<int64_t>(storage.nbytes()));
    }
    EMA_ASSIGN_OR_RETURN(const auto blocks, allocate(sizes));
    for (size_t i = 0; i < storages.size(); ++i) {
      Move(storages[i], {blocks[i]->data(), new Block(blocks[i]), ReleaseBlock, c10::kCPU});
      moved_.push_back(storages[i].getWeakStorageImpl());
    }
    return absl::OkStatus();
  }

  absl::Status MoveBack() override {
    return Catching([&] {
      for (const auto& weak : std::exchange(moved_, {})) {
        const c10::Storage storage(weak.lock());
        if (storage && IsLent(storage)) {
          Move(storage, c10::GetCPUAllocator()->allocate(storage.nbytes()));
        }
      }
      return absl::OkStatus();
    });
  }

  absl::StatusOr<void*> CurrentStream(int gpu) override {
    void* stream = nullptr;
    EMA_RETURN_IF_ERROR(Catching([&] {
      const c10::Device device(c10::kCUDA, static_cast<c10::DeviceIndex>(gpu));
      stream = c10::impl::VirtualGuardImpl(c10::kCUDA).getStream(device).native_handle();
      return absl::OkStatus();
    }));
    return stream;
  }

  absl::StatusOr<std::shared_ptr<const void>> Hold(const std::vector<size_t>& indices) override {
    auto storages = std::make_shared<std::vector<c10::Storage>>();
    for (const size_t index : indices) storages->push_back(state_[index].tensor.storage());
    return storages;
  }

 private:
  using Block = std::shared_ptr<const Mapping>;
  using Mirrors = std::map<const void*, torch::Tensor>;

  static void ReleaseBlock(void* block) { delete static_cast<Block*>(block); }

  static bool IsLent(const c10::Storage& storage) {
    return storage.data_ptr().get_deleter() == ReleaseBlock;
  }

  static void Move(const c10::Storage& storage, c10::DataPtr memory) {
    std::memcpy(memory.get(), storage.data(), storage.nbytes());
    storage.set_data_ptr_noswap(std::move(memory));
  }

  Weight Describe(const Named& named, Mirrors& old_mirrors) {
    Weight weight{named.spec(), named.role};
    torch::Tensor tensor = named.tensor;
    if (tensor.is_meta() || tensor.layout() != c10::kStrided || tensor.is_quantized()) {
      weight.problem = "it is sparse, quantized or on the meta device";
      return weight;
    }
    // A ROCm build calls its devices CUDA too.
    const bool on_cuda = tensor.is_cuda() && !at::detail::getCUDAHooks().hasROCM();
    weight.mirrored = !(tensor.is_cpu() || on_cuda) || tensor.is_conj() || tensor.is_neg();
    if (on_cuda && !weight.mirrored) {
      weight.gpu = static_cast<unsigned char>(tensor.get_device());
    }
    if (weight.mirrored) {
      const void* key = tensor.unsafeGetTensorImpl();
      torch::Tensor& mirror = mirrors_.try_emplace(key, old_mirrors[key]).first->second;
      if (!mirror.defined() || mirror.sizes() != tensor.sizes() ||
          mirror.dtype() != tensor.dtype()) {
        mirror = torch::empty(tensor.sizes(), tensor.dtype());
      }
      tensor = mirror;
    }
    weight.data = static_cast<const std::byte*>(tensor.const_data_ptr());
    if (!IsRowMajor(weight.spec.shape, tensor.strides())) weight.strides = tensor.strides().vec();
    return weight;
  }

  const torch::nn::Module& module_;
  const std::vector<const torch::optim::Optimizer*> optimizers_;
  std::vector<Named> state_;
  Mirrors mirrors_;
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> moved_;
};

// A view that keeps the snapshot's memory alive.
inline torch::Tensor View(const SnapshotTensor& served, const torch::Tensor& target) {
  const std::map<Dtype, c10::ScalarType> averages = {
      {Dtype::kFloat16, c10::kHalf},           {Dtype::kBFloat16, c10::kBFloat16},
      {Dtype::kFloat32, c10::kFloat},          {Dtype::kFloat64, c10::kDouble},
      {Dtype::kComplex64, c10::kComplexFloat}, {Dtype::kComplex128, c10::kComplexDouble}};
  const auto found = averages.find(served.spec.dtype);
  return torch::from_blob(
      served.data, served.spec.shape, [memory = served.memory](void* /*data*/) {},
      torch::dtype(found == averages.end() ? target.scalar_type() : found->second));
}

using Writes = std::vector<std::pair<torch::Tensor, torch::Tensor>>;

// Each of the module's tensors with the value to give it, once every check has passed.
inline absl::StatusOr<Writes> PrepareLoad(const Snapshot& snapshot, const torch::nn::Module& module,
                                          bool skip_constants) {
  const std::vector<Named> state = StateOf(module);
  Manifest targets;
  for (const Named& named : state) targets.push_back(named.spec());
  EMA_ASSIGN_OR_RETURN(const auto matches, snapshot.Match(targets));
  Writes writes;
  for (size_t i = 0; i < state.size(); ++i) {
    if (matches[i] == nullptr || (skip_constants && matches[i]->spec.rule == Rule::kOnce)) continue;
    const torch::Tensor& target = state[i].tensor;
    const torch::Tensor value = View(*matches[i], target);
    if (value.dtype() != target.dtype() &&
        (value.to(target.dtype()).isinf() & value.isfinite()).any().item<bool>()) {
      return InvalidError(TensorText(state[i].name), ": a value overflows ",
                          targets[i].dtype_name());
    }
    writes.emplace_back(target, value);
  }
  return writes;
}

inline absl::Status Write(const Writes& writes) {
  const c10::InferenceMode any_tensor;
  for (const auto& [target, value] : writes) target.copy_(value);
  return absl::OkStatus();
}

}  // namespace torch_internal

// Registers `module`. Large parameters of `optimizers` are lent, so call the tracker's Fence before
// each of their steps; LibTorch's optimizers have no hook that could. The module and the optimizers
// outlive the tracker.
inline absl::StatusOr<std::unique_ptr<Tracker>> Track(
    const torch::nn::Module& module, const TrackerOptions& options,
    std::vector<const torch::optim::Optimizer*> optimizers = {}) {
  return Tracker::Create(
      std::make_shared<torch_internal::ModuleSource>(module, std::move(optimizers)), options);
}

// As Tracker::Teach, for a module that outlives the tracker. The result is for StopTeaching, and
// for giving it other options.
inline absl::StatusOr<std::shared_ptr<WeightSource>> Teach(Tracker& tracker,
                                                           torch::nn::Module& teacher,
                                                           const TeachOptions& options = {}) {
  std::shared_ptr<WeightSource> source = std::make_shared<torch_internal::ModuleSource>(
      teacher, std::vector<const torch::optim::Optimizer*>());
  EMA_RETURN_IF_ERROR(tracker.Teach(source, options));
  return source;
}

// Copies the average into `module`. On a mismatch or an overflow nothing is written. If the module
// is being tracked, pass its `tracker`, whose loan is then ended first.
inline absl::Status LoadInto(const Snapshot& snapshot, torch::nn::Module& module,
                             Tracker* tracker = nullptr) {
  return torch_internal::Catching([&]() -> absl::Status {
    EMA_ASSIGN_OR_RETURN(const auto writes, torch_internal::PrepareLoad(snapshot, module, false));
    if (tracker != nullptr) EMA_RETURN_IF_ERROR(tracker->EndLoan());
    return torch_internal::Write(writes);
  });
}

// While it lives, the module holds a track's average instead of its training weights.
class AverageInUse {
 public:
  // `tracker` tracks `module`, and outlives the result. An empty `track` means the first.
  static absl::StatusOr<std::unique_ptr<AverageInUse>> Create(Tracker& tracker,
                                                              torch::nn::Module& module,
                                                              const std::string& track = "") {
    EMA_ASSIGN_OR_RETURN(const Snapshot snapshot, tracker.GetSnapshot(track));
    EMA_RETURN_IF_ERROR(tracker.EndLoan());
    std::unique_ptr<AverageInUse> swap(new AverageInUse(tracker));
    EMA_RETURN_IF_ERROR(torch_internal::Catching([&]() -> absl::Status {
      EMA_ASSIGN_OR_RETURN(const auto writes, torch_internal::PrepareLoad(snapshot, module, true));
      for (const auto& write : writes) {
        swap->kept_.emplace_back(
            write.first, write.first.detach().to(c10::kCPU, /*non_blocking=*/false, /*copy=*/true));
      }
      return torch_internal::Write(writes);
    }));
    return swap;
  }

  AverageInUse(const AverageInUse&) = delete;
  AverageInUse& operator=(const AverageInUse&) = delete;

  ~AverageInUse() {
    torch_internal::Write(kept_).IgnoreError();
    tracker_.SetAverageInUse(false);
  }

 private:
  explicit AverageInUse(Tracker& tracker) : tracker_(tracker) { tracker_.SetAverageInUse(true); }

  Tracker& tracker_;
  torch_internal::Writes kept_;
};

}  // namespace ema

#endif  // EMA_CLIENT_CPP_EMA_TORCH_H_
