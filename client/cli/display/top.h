// emactl top: a live view of a daemon's models.

#ifndef EMA_CLIENT_CLI_DISPLAY_TOP_H_
#define EMA_CLIENT_CLI_DISPLAY_TOP_H_

#include <cstdint>
#include <optional>

#include "absl/status/status.h"
#include "ema/client.h"

namespace ema {

struct TopOptions {
  double interval = 1;  // In seconds.
  // Prints this many reports one after another, or with 0 goes on for ever. Without it, a terminal
  // gets the live view, and anything else one report.
  std::optional<int64_t> count;
};

// Outlasts a restart of the daemon. Being interrupted is no error.
absl::Status Top(ClientOptions client, const TopOptions& options, bool json);

}  // namespace ema

#endif  // EMA_CLIENT_CLI_DISPLAY_TOP_H_
