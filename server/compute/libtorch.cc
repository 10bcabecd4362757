// Only the stable ABI is used, so one binary runs on torch 2.11 and on later releases.

#include "server/compute/libtorch.h"

#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <exception>

#include "absl/strings/str_cat.h"

namespace ema {
namespace {

using torch::headeronly::ScalarType;

ScalarType ToTorch(Dtype dtype) {
  switch (dtype) {
    case Dtype::kFloat16:
      return ScalarType::Half;
    case Dtype::kBFloat16:
      return ScalarType::BFloat16;
    case Dtype::kFloat64:
      return ScalarType::Double;
    default:
      return ScalarType::Float;
  }
}

torch::stable::Tensor View(const std::byte* data, Dtype dtype, int64_t elements) {
  return torch::stable::from_blob(const_cast<std::byte*>(data), {elements}, {1},
                                  torch::stable::Device(torch::headeronly::DeviceType::CPU),
                                  ToTorch(dtype));
}

}  // namespace

absl::Status LibTorchCast(const std::byte* from, Dtype from_dtype, std::byte* to, Dtype to_dtype,
                          int64_t elements) {
  try {
    torch::stable::Tensor target = View(to, to_dtype, elements);
    torch::stable::copy_(target, View(from, from_dtype, elements));
  } catch (const std::exception& error) {
    return absl::InternalError(absl::StrCat("LibTorch could not cast: ", error.what()));
  }
  return absl::OkStatus();
}

}  // namespace ema
