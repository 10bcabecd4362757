#include <ATen/ops/allclose.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/lerp.h>
#include <ATen/ops/linspace.h>

#include <utility>

#include "tests/support/cpp/every_target.h"

namespace ema {
namespace {

class KernelAndLibTorch : public EveryTarget {};
INSTANTIATE_TEST_SUITE_P(All, KernelAndLibTorch, EveryTarget::Targets(), EveryTarget::Name);

std::byte* Bytes(const at::Tensor& tensor) { return static_cast<std::byte*>(tensor.data_ptr()); }

TEST_P(KernelAndLibTorch, AgreeOverARunOfUpdates) {
  constexpr int64_t kCount = 10'007;
  const std::vector<std::pair<Dtype, at::ScalarType>> types = {{Dtype::kFloat32, at::kFloat},
                                                               {Dtype::kFloat64, at::kDouble},
                                                               {Dtype::kFloat16, at::kHalf},
                                                               {Dtype::kBFloat16, at::kBFloat16}};
  const at::Tensor phases = at::linspace(0, 1000, kCount, at::kDouble);
  for (const auto& [dtype, torch_dtype] : types) {
    for (const auto& [shadow, torch_shadow] : {types[0], types[1]}) {
      at::Tensor expected = phases.cos().to(torch_shadow);
      at::Tensor average = expected.clone();
      for (int step = 1; step <= 20; ++step) {
        const double rate = 1.0 / step;
        const at::Tensor weights = phases.mul(step).sin().to(torch_dtype);
        const at::Tensor next = at::empty_like(average);
        ASSERT_TRUE(
            RunKernel({Bytes(weights), dtype, Bytes(average), Bytes(next), shadow, kCount, rate})
                .finite);
        average = next;
        expected = at::lerp(expected, weights.to(torch_shadow), rate);
      }
      EXPECT_TRUE(at::allclose(average, expected, 0, shadow == Dtype::kFloat32 ? 5e-7 : 1e-15))
          << DtypeName(dtype) << " into " << DtypeName(shadow);
    }
  }
}

}  // namespace
}  // namespace ema
