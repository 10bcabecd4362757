#include "ema/torch.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/StreamGuard.h>
#include <dlfcn.h>
#include <torch/cuda.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/sgd.h>

#include "tests/support/cpp/with_daemon.h"

namespace ema {
namespace {

// Before any other use of LibTorch, which looks for its CUDA half once and remembers the answer.
const bool kCudaIsLoaded = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_GLOBAL) != nullptr;

torch::nn::Sequential MakeNetwork(int64_t width = 128) {
  torch::manual_seed(0);
  return torch::nn::Sequential(torch::nn::Linear(64, width), torch::nn::BatchNorm1d(width));
}

class TorchModule : public WithDaemon {
 protected:
  void Step(Tracker* tracker) {
    optimizer_.zero_grad();
    network_->forward(torch::randn({8, 64})).sin().mean().backward();
    if (tracker != nullptr) {
      ASSERT_TRUE(IsOk(tracker->Fence()));
    }
    optimizer_.step();
    if (tracker != nullptr) {
      ASSERT_TRUE(IsOk(tracker->Push()));
    }
  }

  torch::nn::Sequential network_ = MakeNetwork();
  torch::optim::SGD optimizer_{network_->parameters(), 0.5};
  torch::Tensor weight_ = network_->parameters().front();
};

TEST_F(TorchModule, IsLentOnAGpuInTheOrderOfItsStream) {
  ASSERT_EQ(at::detail::getCUDAHooks().isBuilt(), kCudaIsLoaded) << "a GPU would go unnoticed";
  if (!torch::cuda::is_available()) GTEST_SKIP() << "LibTorch finds no GPU";
  const c10::Device gpu(c10::kCUDA, 0);
  const c10::StreamGuard side(c10::impl::VirtualGuardImpl(c10::kCUDA).getNewStream(gpu));
  torch::nn::Linear layer(2048, 2048);
  layer->to(gpu);
  torch::optim::SGD optimizer(layer->parameters(), 0.5);
  for (const std::string device : {"cuda", "cpu"}) {
    TrackerOptions options = Options(device);
    options.shadow_device = device;
    const std::unique_ptr<Tracker> tracker = Track(*layer, options, {&optimizer}).value();
    torch::Tensor expected = layer->weight.detach().to(torch::kDouble);
    for (int step = 0; step < 12; ++step) {
      layer->forward(torch::randn({8192, 2048}, gpu)).sin().mean().backward();
      ASSERT_TRUE(IsOk(tracker->Fence()));
      optimizer.step();
      ASSERT_TRUE(IsOk(tracker->Push()));
      expected = (expected + layer->weight.detach()) / 2;
    }
    torch::nn::Linear average(2048, 2048);
    average->to(gpu);
    ASSERT_TRUE(IsOk(LoadInto(tracker->GetSnapshot("").value(), *average)));
    EXPECT_TRUE(average->weight.allclose(expected.to(torch::kFloat), 1e-6, 1e-8));
    const ModelStats stats = MakeClient().Stats(device).value();
    EXPECT_EQ(stats.transport + " " + stats.capture,
              device == "cpu" ? "shm lend" : "cuda-ipc lend");
  }
}

TEST_F(TorchModule, IsLentAndAveragedAsInFloat64WithItsViewsKept) {
  const torch::Tensor view = weight_.detach().t();
  const std::unique_ptr<Tracker> tracker = Track(*network_, Options(), {&optimizer_}).value();
  torch::Tensor expected = weight_.detach().to(torch::kDouble);
  for (int step = 0; step < 12; ++step) {
    Step(tracker.get());
    expected = (expected + weight_.detach().to(torch::kDouble)) / 2;
  }
  torch::nn::Sequential average = MakeNetwork();
  ASSERT_TRUE(IsOk(LoadInto(tracker->GetSnapshot("").value(), *average)));
  EXPECT_EQ(MakeClient().Stats("model").value().capture, "lend");
  EXPECT_TRUE(torch::allclose(average->parameters().front().to(torch::kDouble), expected, 0, 1e-7));
  EXPECT_EQ(average->named_buffers()["1.num_batches_tracked"].item<int64_t>(), 12);

  const void* lent = weight_.data_ptr();
  ASSERT_TRUE(IsOk(tracker->Close()));
  EXPECT_NE(weight_.data_ptr(), lent);
  Step(nullptr);
  EXPECT_TRUE(torch::equal(view.t(), weight_));
}

TEST_F(TorchModule, GetsItsTrainingWeightsBackAfterItsAverageWasInUse) {
  const std::unique_ptr<Tracker> tracker = Track(*network_, Options(), {&optimizer_}).value();
  for (int step = 0; step < 6; ++step) Step(tracker.get());
  const torch::Tensor trained = weight_.detach().clone();
  {
    const auto in_use = AverageInUse::Create(*tracker, *network_).value();
    EXPECT_FALSE(torch::equal(weight_, trained));
    EXPECT_TRUE(Fails(tracker->Push(), absl::StatusCode::kAborted, "holds its average"));
  }
  EXPECT_TRUE(torch::equal(weight_, trained));
  Step(tracker.get());
  EXPECT_TRUE(warnings_.empty());
}

TEST_F(TorchModule, IsTaughtTheAverageOfTheStepBeforeUntilThatIsStopped) {
  const std::unique_ptr<Tracker> tracker = Track(*network_, Options(), {&optimizer_}).value();
  EXPECT_TRUE(Fails(Teach(*tracker, *network_).status(), absl::StatusCode::kInvalidArgument,
                    "is a tracked one too"));
  torch::nn::Sequential narrower = MakeNetwork(32);
  EXPECT_TRUE(Fails(Teach(*tracker, *narrower).status(), absl::StatusCode::kFailedPrecondition,
                    "has shape [32,64] in the teacher"));
  torch::nn::Sequential teacher = MakeNetwork();
  teacher->to(torch::kDouble);
  const std::shared_ptr<WeightSource> taught =
      Teach(*tracker, *teacher, {.buffers = false}).value();
  const torch::Tensor found = teacher->parameters().front();
  torch::Tensor expected = weight_.detach().to(torch::kDouble);
  for (int step = 0; step < 8; ++step) {
    Step(tracker.get());
    EXPECT_TRUE(torch::allclose(found, expected, 0, 1e-7));
    expected = (expected + weight_.detach().to(torch::kDouble)) / 2;
  }
  EXPECT_FALSE(teacher->named_buffers()["1.running_mean"].any().item<bool>());
  ASSERT_TRUE(IsOk(tracker->StopTeaching(*taught)));
  const torch::Tensor last = found.detach().clone();
  Step(tracker.get());
  EXPECT_TRUE(torch::equal(found, last));
}

TEST_F(TorchModule, OfAnotherShapeIsRefusedByName) {
  const std::unique_ptr<Tracker> tracker = Track(*network_, Options()).value();
  torch::nn::Sequential other = MakeNetwork(32);
  EXPECT_TRUE(Fails(LoadInto(tracker->GetSnapshot("").value(), *other),
                    absl::StatusCode::kFailedPrecondition, "\"0.weight\" has shape [32,64]"));
}

}  // namespace
}  // namespace ema
