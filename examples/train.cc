// Trains a small LibTorch network on noisy data, with its average kept by emad, and then scores the
// training weights and the average. With no daemon running, one is started.

#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/sgd.h>

#include <filesystem>
#include <iostream>

#include "ema/torch.h"

namespace {

constexpr int kSteps = 600;

torch::nn::Sequential MakeNetwork() {
  return torch::nn::Sequential(torch::nn::Linear(32, 256), torch::nn::ReLU(),
                               torch::nn::Linear(256, 1));
}

torch::Tensor Truth(const torch::Tensor& inputs) { return inputs.mean(1, true) * 4; }

double Score(torch::nn::Sequential& network, const torch::Tensor& inputs) {
  const torch::NoGradGuard no_grad;
  return torch::mse_loss(network->forward(inputs), Truth(inputs)).item<double>();
}

absl::Status Run() {
  torch::manual_seed(0);
  torch::nn::Sequential network = MakeNetwork();
  torch::optim::SGD optimizer(network->parameters(), 0.02);

  const ema::TrackerOptions options{
      .name = "cpp-example",
      .tracks = {{"default", {ema::Ramp{0.99}}}},
      .if_exists = ema::IfExists::kReplaceEnded,
      .daemon_program = std::filesystem::canonical("/proc/self/exe").replace_filename("emad")};
  EMA_ASSIGN_OR_RETURN(const auto tracker, ema::Track(*network, options, {&optimizer}));

  for (int step = 0; step < kSteps; ++step) {
    const torch::Tensor inputs = torch::randn({16, 32});
    const torch::Tensor targets = Truth(inputs) + 0.5 * torch::randn({16, 1});
    optimizer.zero_grad();
    torch::mse_loss(network->forward(inputs), targets).backward();
    EMA_RETURN_IF_ERROR(tracker->Fence());  // The daemon has read the last step by now.
    optimizer.step();
    EMA_RETURN_IF_ERROR(tracker->Push());
  }
  // Any other process gets it from ema::Client::GetSnapshot.
  EMA_ASSIGN_OR_RETURN(const ema::Snapshot snapshot, tracker->GetSnapshot(""));
  EMA_RETURN_IF_ERROR(tracker->Close());

  torch::nn::Sequential average = MakeNetwork();
  EMA_RETURN_IF_ERROR(ema::LoadInto(snapshot, *average));

  const torch::Tensor held_out = torch::randn({4096, 32});
  std::cout << "mean squared error at step " << snapshot.step() << ": training weights "
            << Score(network, held_out) << ", average " << Score(average, held_out) << '\n';
  return absl::OkStatus();
}

}  // namespace

int main() {
  const absl::Status status = Run();
  if (!status.ok()) std::cerr << status.message() << '\n';
  return status.ok() ? 0 : 1;
}
