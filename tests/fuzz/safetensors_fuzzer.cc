// The input is a safetensors file, or the index of a sharded set.

#include "common/tensor/safetensors_format.h"
#include "tests/fuzz/fuzz.h"

namespace ema::safetensors {
namespace {

void CheckHeader(absl::string_view json, int64_t data_bytes) {
  const absl::StatusOr<Header> header = ParseHeader(json, data_bytes);
  RequireClear(header.status());
  if (!header.ok()) return;
  for (const TensorSpec& tensor : header->tensors) data_bytes -= tensor.bytes();
  Require(data_bytes == 0, "the tensors fill the file");
}

void CheckFile(absl::string_view file) {
  const absl::StatusOr<int64_t> bytes =
      HeaderBytes(file.substr(0, kOpeningBytes), std::ssize(file));
  RequireClear(bytes.status());
  if (!bytes.ok()) return;
  Require(kLengthBytes + *bytes <= std::ssize(file), "the header is in the file");
  CheckHeader(file.substr(kLengthBytes, *bytes), std::ssize(file) - kLengthBytes - *bytes);
}

void CheckIndex(absl::string_view json) {
  const auto index = ParseIndex(json);
  RequireClear(index.status());
  if (!index.ok()) return;
  for (const auto& [tensor, shard] : *index) {
    Require(!shard.starts_with('/') && ("/" + shard + "/").find("/../") == std::string::npos,
            "a shard is in the index's folder");
  }
}

}  // namespace
}  // namespace ema::safetensors

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const absl::string_view input(reinterpret_cast<const char*>(data), size);
  ema::safetensors::CheckFile(input);
  // Also with no length before it, which most mutations would make wrong.
  ema::safetensors::CheckHeader(input, 16);
  ema::safetensors::CheckIndex(input);
  return 0;
}
