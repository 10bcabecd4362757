#include "client/cpp/connection/patience.h"

#include <algorithm>

#include "common/base/reason.h"
#include "common/base/status.h"
#include "common/base/stopwatch.h"

namespace ema {
absl::Status Await(const Patience& patience, absl::FunctionRef<bool()> wait_a_slice) {
  // A round that took longer than this was spent suspended, which is not the daemon's fault.
  constexpr double kLongestRoundSeconds = 1.5;
  for (double waited = 0; waited < patience.timeout;) {
    const Stopwatch round;
    if (wait_a_slice()) return absl::OkStatus();
    if (patience.check_interrupt) EMA_RETURN_IF_ERROR(patience.check_interrupt());
    const bool progress = patience.made_progress && patience.made_progress();
    waited = progress ? 0 : waited + std::min(round.Seconds(), kLongestRoundSeconds);
  }
  return Because(kNoProgress, absl::DeadlineExceededError(
                                  absl::StrCat("no progress in ", patience.timeout, " s")));
}

bool IsTimeout(const absl::Status& status) { return Has(status, kNoProgress); }

}  // namespace ema
