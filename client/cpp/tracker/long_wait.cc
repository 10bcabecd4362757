#include "client/cpp/tracker/long_wait.h"

#include <functional>

#include "absl/strings/str_format.h"
#include "common/base/status.h"

namespace ema {
namespace {

constexpr double kLongSeconds = 2;
// Waits that take longer than this to add up are under a twentieth of the trainer's time.
constexpr double kWithinSeconds = 20 * kLongSeconds;
// A daemon that is well answers at once, even while it updates.
constexpr double kAskSeconds = 0.5;

}  // namespace

absl::Status LongWait::Time(For what, absl::FunctionRef<absl::Status(const Patience&)> wait) {
  if (since_first_.Seconds() > kWithinSeconds) {
    waited_ = 0;
    since_first_ = Stopwatch();
  }
  const Stopwatch time;
  const auto between_slices = [&] {
    TellIfLong(what, time.Seconds());
    return options_.client.check_interrupt ? options_.client.check_interrupt() : absl::OkStatus();
  };
  absl::Status status = wait({kForever, std::cref(between_slices)});
  if (status.ok()) TellIfLong(what, time.Seconds());
  waited_ += time.Seconds();
  return status;
}

void LongWait::TellIfLong(For what, double this_wait) {
  const double waited = waited_ + this_wait;
  if (has_told_ || waited < kLongSeconds) return;
  const std::string why = Explain(what, this_wait);
  waited_ = -this_wait;
  if (why.empty()) return;
  has_told_ = true;
  const std::string text =
      absl::StrFormat("model %s: training has waited %.1f s for the daemon, %s",
                      Quoted(options_.name), waited, why);
  if (options_.on_long_wait) return options_.on_long_wait({Notice::Kind::kSlowPath, text});
  notify_(Notice::Kind::kSlowPath, text);
}

std::string LongWait::Explain(For what, double this_wait) {
  ClientOptions quick = options_.client;
  quick.timeout = kAskSeconds;
  quick.check_interrupt = nullptr;
  const absl::StatusOr<Client> client = Client::Create(quick);
  const absl::StatusOr<ModelStats> stats =
      client.ok() ? client->Stats(options_.name) : client.status();
  const char* or_skip = options_.shard.count > 1 || teaches_
                            ? ""
                            : ", or pass when_busy=\"skip\" to leave such steps out of the average";
  if (!stats.ok()) {
    return absl::StrCat("which does not answer: it may be stopped or restarting, and gets ",
                        options_.client.timeout, " s (timeout); look at it with `emactl doctor`",
                        or_skip, ". Pass on_error=\"continue\" to outlast the timeout");
  }
  if (stats->block_wait_seconds > kLongSeconds / 2) {
    return "whose disk takes blocks more slowly than they end, and which loses none; raise the "
           "block of Windows, or give it a faster state folder";
  }
  if (stats->waits_for_checkpoint || stats->checkpoint_wait_seconds > kLongSeconds / 2) {
    return absl::StrCat(
        "whose updates wait while it writes a checkpoint, since it has no memory "
        "for another ",
        stats->tracks.front().bytes,
        " bytes a track; free that much and raise emad --max-memory, or raise "
        "--checkpoint-seconds or --checkpoint-steps",
        or_skip);
  }
  // A thread that runs ahead of its GPU waits too, and that costs nothing.
  const double stall = stats->trainer_stall_seconds;
  const double stalled = stall - std::exchange(last_stall_seconds_, stall).value_or(stall);
  if (!model_.gpus().empty() && stalled < kLongSeconds / 8) return "";
  if (what == For::kTeacher) {
    return absl::StrFormat(
        "whose update of %.2g s and cast for the teacher take longer than a step; raise `every` of "
        "the schedule and of teach(), or give the daemon more cores",
        stats->last_update_seconds);
  }
  return absl::StrFormat(
      "whose update takes %.2g s%s, which is longer than %s; raise the schedule's `every`, give "
      "the daemon more cores%s",
      stats->applied > 0 ? stats->last_update_seconds : this_wait,
      stats->applied > 0 ? "" : " or more",
      what == For::kSlot ? "a step" : "the time from a push to the optimizer's next step", or_skip);
}

}  // namespace ema
