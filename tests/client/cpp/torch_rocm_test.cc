// A ROCm build of LibTorch calls its devices CUDA. These hooks and this tensor stand for one.

#include <ATen/detail/CUDAHooksInterface.h>
#include <gtest/gtest.h>

#include <array>

#include "ema/torch.h"
#include "tests/support/cpp/expect_status.h"

namespace at {

struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs /*arguments*/) {}
  bool hasROCM() const override { return true; }
};

REGISTER_CUDA_HOOKS(CUDAHooks)

}  // namespace at

namespace ema {
namespace {

TEST(TorchModule, OnRocmIsMirroredOnTheHostAndNotGivenToTheCudaDriver) {
  std::array<float, 4> memory{};
  c10::Storage storage({}, sizeof(memory), c10::DataPtr(memory.data(), c10::Device(c10::kCUDA, 0)));
  const torch::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CUDA),
      caffe2::TypeMeta::Make<float>());
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous({4});
  ASSERT_TRUE(tensor.is_cuda());
  torch::nn::Module module;
  module.register_buffer("values", tensor);

  torch_internal::ModuleSource source(module, {});
  std::vector<Weight> weights;
  ASSERT_TRUE(IsOk(source.Refresh(weights).status()));
  ASSERT_EQ(weights.size(), 1);
  EXPECT_EQ(weights[0].gpu, kOnHost);
  EXPECT_TRUE(weights[0].mirrored);
  EXPECT_NE(weights[0].data, static_cast<const void*>(memory.data()));
}

}  // namespace
}  // namespace ema
