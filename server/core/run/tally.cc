#include "server/core/run/tally.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

#include "absl/strings/str_format.h"
#include "common/base/status.h"
#include "server/core/run/decay.h"

namespace ema {
namespace {

// An fp32 shadow drifts by about 2e-4 of its value at a rate of 1e-4, and by 2e-3 at 1e-5.
constexpr double kSmallestFloat32Rate = 5e-5;
constexpr double kStallSampleSeconds = 10;

void SetDecay(TrackStats& stats, double log_decay_per_step) {
  stats.decay = std::exp(log_decay_per_step);
  stats.half_life = std::numbers::ln2 / std::abs(log_decay_per_step);
}

}  // namespace

Tally::Tally(const std::vector<TrackSpec>& tracks, const Version& first)
    : stats_{.transport = "stream", .capture = "copy", .shadow_dtype = first.layout->shadow},
      warned_of_precision_(tracks.size()) {
  for (size_t i = 0; i < tracks.size(); ++i) {
    const TrackProgress& progress = first.tracks[i].progress;
    TrackStats& stats = stats_.tracks.emplace_back(tracks[i].name);
    // Until there is an update, the stats show the decay of the step that comes next.
    if (progress.step == std::numeric_limits<int64_t>::max()) continue;
    const double next =
        Advance(tracks[i].schedule, progress, progress.step + 1, progress.samples).log_decay;
    if (next < 0) SetDecay(stats, next);
  }
}

void Tally::Count(const PushSpec& push, const Update& update, const std::vector<TrackSpec>& tracks,
                  PushResult& result) {
  stats_.transport = push.delivery.transport;
  stats_.last_push_bytes = push.delivery.bytes;
  stats_.capture = push.delivery.lent ? "lend" : "copy";
  stats_.lent_share = push.delivery.lent_share;
  stats_.not_lent = push.delivery.not_lent;
  if (result.outcome != PushOutcome::kApplied) {
    ++(result.outcome == PushOutcome::kRejected ? stats_.rejected : stats_.revoked);
    return;
  }
  const auto averaged =
      static_cast<double>(std::max<int64_t>(update.layout().averaged_elements, 1));
  int64_t most_skipped = 0;
  for (const TrackMove& move : update.moves()) {
    const Schedule& schedule = tracks[move.track].schedule;
    const int64_t before = update.base()->tracks[move.track].progress.step;
    const int64_t skipped = push.step / schedule.every - before / schedule.every - 1;
    most_skipped = std::max(most_skipped, skipped);
    TrackStats& stats = stats_.tracks[move.track];
    ++stats.applied;
    stats.skipped += skipped;
    stats.distance = std::sqrt(move.squared_distance / averaged);
    SetDecay(stats, move.log_decay / static_cast<double>(push.step - before));
    // A cosine schedule is meant to come to rest.
    if (!std::holds_alternative<Cosine>(schedule.curve)) {
      CheckPrecision(move.track, move.log_decay, result.warnings);
    }
  }
  ++stats_.applied;
  stats_.in_place = !update.takes_spares();
  stats_.skipped += most_skipped;
  stats_.last_update_seconds = update.seconds();
  stats_.total_update_seconds += update.seconds();
}

void Tally::NoteTotals(const TrainerTotals& totals) {
  stats_.trainer_wait_seconds = std::max(stats_.trainer_wait_seconds, totals.wait_seconds);
  stats_.trainer_stall_seconds = std::max(stats_.trainer_stall_seconds, totals.stall_seconds);
  stats_.busy = std::max(stats_.busy, totals.busy);
  if (!stalls_.empty() && stalls_.back().age.Seconds() < kStallSampleSeconds) return;
  if (stalls_.size() == 2) stalls_.erase(stalls_.begin());
  stalls_.push_back({stats_.trainer_stall_seconds});
}

double Tally::StallShare() const {
  if (stalls_.empty()) return 0;
  const StallSample& first = stalls_.front();
  // So that the slow first pushes of a run do not count for much.
  const double seconds = std::max(first.age.Seconds(), kStallSampleSeconds);
  return std::min((stats_.trainer_stall_seconds - first.seconds) / seconds, 1.0);
}

void Tally::NoteSkipped(const PushSpec& push) {
  stats_.answered_step = push.step;
  NoteTotals(push.totals);
}

void Tally::NoteWait(double seconds, bool goes_on) {
  stats_.checkpoint_wait_seconds += seconds;
  stats_.waits_for_checkpoint = goes_on;
}

void Tally::ChangeTrainer() {
  stats_.trainer_wait_seconds = stats_.trainer_stall_seconds = 0;
  stats_.busy = stats_.answered_step = 0;
  stalls_.clear();
  warned_of_precision_.assign(warned_of_precision_.size(), false);
}

void Tally::CheckPrecision(const std::vector<TrackSpec>& tracks,
                           std::vector<std::string>& warnings) {
  for (size_t i = 0; i < tracks.size(); ++i) {
    const Schedule& schedule = tracks[i].schedule;
    if (const std::optional<double> decay = NamedDecay(schedule)) {
      CheckPrecision(i, static_cast<double>(schedule.every) * std::log(*decay), warnings);
    }
  }
}

void Tally::CheckPrecision(size_t track, double log_decay, std::vector<std::string>& warnings) {
  const double rate = -std::expm1(log_decay);
  if (stats_.shadow_dtype != Dtype::kFloat32 || warned_of_precision_[track] || rate <= 0 ||
      rate >= kSmallestFloat32Rate) {
    return;
  }
  warned_of_precision_[track] = true;
  warnings.push_back(absl::StrFormat(
      "track %s takes in only %.2g of the weights in an update, and a float32 shadow rounds much "
      "of that away; pass shadow_dtype=torch.float64",
      Quoted(stats_.tracks[track].name), rate));
}

}  // namespace ema
