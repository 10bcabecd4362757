// The safetensors format: an 8-byte length, a JSON header, and the tensors' bytes with no holes.
// The parsers here do no I/O, and take any bytes.

#ifndef EMA_COMMON_TENSOR_SAFETENSORS_FORMAT_H_
#define EMA_COMMON_TENSOR_SAFETENSORS_FORMAT_H_

#include <cstdint>
#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "common/tensor/tensor.h"

namespace ema::safetensors {

inline constexpr int64_t kLengthBytes = 8;
inline constexpr int64_t kMaxHeaderBytes = 100'000'000;
inline constexpr const char* kMetadataKey = "__metadata__";
// How much of a file HeaderBytes needs to see.
inline constexpr int64_t kOpeningBytes = 32;

struct Header {
  // Valid, with the rule kOnce, and in the order in which their bytes fill the rest of the file.
  Manifest tensors;
  std::map<std::string, std::string> metadata;
};

// The JSON of `header`, padded to a multiple of 8 bytes. Rules and aliases are not looked at, and
// no tensor may be called kMetadataKey.
std::string HeaderText(const Header& header);

// The header's length, which fits in the file. For a file of another format, the error says which.
absl::StatusOr<int64_t> HeaderBytes(absl::string_view opening, int64_t file_bytes);

// `data_bytes` is what the file holds after the header.
absl::StatusOr<Header> ParseHeader(absl::string_view json, int64_t data_bytes);

// The index of a sharded set: for each tensor, its shard. That is a path which does not lead out of
// the index's folder.
absl::StatusOr<std::map<std::string, std::string>> ParseIndex(absl::string_view json);

}  // namespace ema::safetensors

#endif  // EMA_COMMON_TENSOR_SAFETENSORS_FORMAT_H_
