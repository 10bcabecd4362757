#ifndef EMA_SERVER_CORE_RUN_TALLY_H_
#define EMA_SERVER_CORE_RUN_TALLY_H_

#include <string>
#include <vector>

#include "common/base/stopwatch.h"
#include "common/protocol/stats.h"
#include "server/core/run/push.h"

namespace ema {

// A run's counters, and the warnings that come of watching its decays. Not thread-safe.
class Tally {
 public:
  Tally(const std::vector<TrackSpec>& tracks, const Version& first);

  // The fields that count. Whatever can be read off the run or the shadow is left empty.
  const ModelStats& stats() const { return stats_; }

  void CountRepeat() { ++stats_.repeated; }
  void CountDisturbed() { ++stats_.disturbed; }
  void NoteSkipped(const PushSpec& push);
  void NoteWait(double seconds, bool goes_on);
  // For a push whose weights came. Adds to the result's warnings.
  void Count(const PushSpec& push, const Update& update, const std::vector<TrackSpec>& tracks,
             PushResult& result);

  // The totals that the trainer reports, which start again with a new one.
  void NoteTotals(const TrainerTotals& totals);
  void ChangeTrainer();
  // As ModelStats::stall_share.
  double StallShare() const;

  // Warns of each track whose schedule is set to reach a decay that the shadow is too narrow for.
  void CheckPrecision(const std::vector<TrackSpec>& tracks, std::vector<std::string>& warnings);

 private:
  struct StallSample {
    double seconds = 0;
    Stopwatch age;
  };

  void CheckPrecision(size_t track, double log_decay, std::vector<std::string>& warnings);

  ModelStats stats_;
  std::vector<StallSample> stalls_;  // At most two, the older first.
  std::vector<bool> warned_of_precision_;
};

}  // namespace ema

#endif  // EMA_SERVER_CORE_RUN_TALLY_H_
