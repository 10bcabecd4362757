// What a push says besides its weights, and what it is answered.

#ifndef EMA_SERVER_CORE_RUN_PUSH_H_
#define EMA_SERVER_CORE_RUN_PUSH_H_

#include <cstdint>
#include <string>
#include <vector>

#include "server/core/run/limits.h"
#include "server/core/shadow/update.h"

namespace ema {

// How a push's weights came, for the stats.
struct Delivery {
  const char* transport = "stream";
  bool lent = false;
  int64_t bytes = 0;
  double lent_share = 0;
  std::string not_lent;
};

// As ema.v1.SkippedPush.
struct SkippedPush {
  int64_t step = 0;
  int64_t samples = 0;
  DecayOverrides decays;
};

// What the trainer has counted so far.
struct TrainerTotals {
  double wait_seconds = 0;
  double stall_seconds = 0;
  int64_t busy = 0;
};

// As ema.v1.PushHeader.
struct PushSpec {
  uint64_t tracker_id = 0;
  int64_t step = 0;
  int64_t samples = 0;
  DecayOverrides decays;
  RuleChanges rule_changes;
  TrainerTotals totals;
  int64_t previous_step = 0;
  Limit max_gap = Limits().step_gap;  // The daemon's.
  Delivery delivery;
  std::vector<SkippedPush> skipped;
  bool is_whole = false;  // Its weights are all there from the start, and will not be taken back.
  bool is_skipped = false;
};

// The numbers are those of ema.v1.PushOutcome.
enum class PushOutcome : uint8_t {
  kApplied = 1,
  kRepeated,
  kNotDue,
  kRejected,
  kRevoked,
  kNeedsWeights
};

struct PushResult {
  PushOutcome outcome;
  std::vector<std::string> warnings;
  bool disturbed = false;  // It was applied in place, and its trainer then did not vouch for it.
};

}  // namespace ema

#endif  // EMA_SERVER_CORE_RUN_PUSH_H_
