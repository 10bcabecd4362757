// What the fuzz targets share.

#ifndef EMA_TESTS_FUZZ_FUZZ_H_
#define EMA_TESTS_FUZZ_FUZZ_H_

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "common/base/text.h"

namespace ema {

inline void Require(bool holds, const char* promise) {
  if (holds) return;
  std::fprintf(stderr, "broken: %s\n", promise);
  std::abort();
}

// Bad input is never an internal error, and its message is safe to show.
inline void RequireClear(const absl::Status& status) {
  const std::string message(status.message());
  Require(!absl::IsInternal(status), message.c_str());
  Require(Printable(message) == message, Printable(message).c_str());
}

struct Record {
  uint8_t kind;
  std::string bytes;
};

// Each record is a byte for its kind, a byte for its length, and that many bytes.
inline std::vector<Record> RecordsOf(const uint8_t* data, size_t size) {
  std::vector<Record> records;
  const absl::string_view input(reinterpret_cast<const char*>(data), size);
  for (size_t at = 0; at + 2 <= size; at += 2 + data[at + 1]) {
    records.push_back({data[at], std::string(input.substr(at + 2, data[at + 1]))});
  }
  return records;
}

}  // namespace ema

#endif  // EMA_TESTS_FUZZ_FUZZ_H_
