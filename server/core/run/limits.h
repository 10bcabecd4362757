// What the daemon refuses to go past. docs/reference/limits.md describes each, and its flag.

#ifndef EMA_SERVER_CORE_RUN_LIMITS_H_
#define EMA_SERVER_CORE_RUN_LIMITS_H_

#include <cstdint>
#include <string>

#include "absl/strings/str_cat.h"

namespace ema {

struct Limit {
  // Ends a refusal.
  std::string Text() const { return absl::StrCat("; the limit is ", value, " (emad ", flag, ")"); }

  const char* flag;
  int64_t value;
};

// That on memory is the MemoryBudget's.
struct Limits {
  Limit models{"--max-models", 4096};
  Limit tensors{"--max-tensors", int64_t{1} << 22};
  Limit snapshots{"--max-snapshots", 1024};
  Limit connections{"--max-connections", 1024};
  // A time in seconds, passed as the step by mistake, is above it.
  Limit step_gap{"--max-step-gap", 1'000'000'000};
  // These start at the most that clients and files can carry.
  Limit tracks{"--max-tracks", 64};
  Limit name_bytes{"--max-name-bytes", 255};
  Limit tensor_name_bytes{"--max-tensor-name-bytes", 4096};
  Limit rank{"--max-rank", 64};
};

}  // namespace ema

#endif  // EMA_SERVER_CORE_RUN_LIMITS_H_
