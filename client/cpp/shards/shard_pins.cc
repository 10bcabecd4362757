#include "client/cpp/shards/shard_pins.h"

#include <algorithm>
#include <limits>
#include <thread>

#include "common/base/status.h"
#include "common/base/stopwatch.h"
#include "common/protocol/wire/wire.h"
#include "common/tensor/shards.h"
#include "ema/v1/service.pb.h"

namespace ema {
namespace {

// A job that has answered no push for this long may be waiting for this very reader.
constexpr double kPauseSeconds = 0.25;
constexpr std::chrono::milliseconds kFirstPoll(1);

// ABORTED if the model is no longer of `run_id`.
absl::Status ReadAnswer(ReservedStep::Pin& pin, const std::string& run_id) {
  v1::ReserveResponse response;
  if (!pin.call->Read(response)) {
    EMA_RETURN_IF_ERROR(pin.call->Finish());
    return absl::UnavailableError("the daemon ended the reservation");
  }
  if (response.run_id() != run_id) return absl::AbortedError("it was replaced");
  pin.id = response.reservation_id();
  pin.pinned = response.pinned();
  pin.step = response.answered_step();
  EMA_ASSIGN_OR_RETURN(pin.state, FromWire(response.state()));
  return absl::OkStatus();
}

// The step to ask for: `lead` past the furthest shard, unless one has ended.
absl::StatusOr<int64_t> Aim(const Family& family, std::optional<int64_t> wanted, int64_t lead) {
  int64_t furthest = 0;
  for (const Family::Member& member : family.members) {
    furthest = std::max(furthest, member.stats.answered_step);
  }
  int64_t step =
      wanted.value_or(furthest + std::min(lead, std::numeric_limits<int64_t>::max() - furthest));
  for (const Family::Member& member : family.members) {
    const ModelStats& stats = member.stats;
    if (stats.state == RunState::kRunning || stats.awaits_trainer) continue;
    step = wanted.value_or(furthest);
    if (stats.answered_step >= step) continue;
    const std::string ended =
        absl::StrCat(family.count > 1 ? RanksText({member.rank}) : "its run", " ",
                     RunStateName(stats.state), " at step ", stats.answered_step);
    if (wanted) return StepError(ended, ", and so never has step ", step);
    return absl::DataLossError(absl::StrCat(
        ended, ", and another is at step ", step, ", so the shards have no step in common; ",
        stats.state == RunState::kCrashed ? "resume the job"
                                          : "have every rank push the same steps",
        ", or take each as it is with mixed_steps=True (emactl pull --mixed-steps)"));
  }
  return step;
}

absl::Status TimedOut(const Family& family, int64_t step, double timeout) {
  std::vector<int> late;
  for (const Family::Member& member : family.members) {
    if (member.stats.answered_step < step) late.push_back(member.rank);
  }
  return absl::UnavailableError(absl::StrCat(
      "waited ", timeout, " s for step ", step, ", but ",
      late.empty() ? "every step passed before it could be reserved"
                   : (family.count > 1 ? RanksText(late) : "its run") + " did not get there"));
}

}  // namespace

std::unique_ptr<ReservedStep> ReservedStep::Of(std::vector<Pin> pins) {
  std::unique_ptr<ReservedStep> self(new ReservedStep());
  self->pins_ = std::move(pins);
  return self;
}

ReservedStep::~ReservedStep() {
  if (CheckNotForked().ok()) return;
  for (Pin& pin : pins_) [[maybe_unused]]
    const Call* parents = pin.call.release();
}

absl::StatusOr<ReservedStep::Outcome> ReservedStep::Try(const Family& family,
                                                        std::optional<int64_t> step, bool may_stall,
                                                        absl::FunctionRef<bool()> out_of_time,
                                                        const Patience& patience) {
  pins_.clear();
  for (const auto& [rank, daemon, stats] : family.members) {
    EMA_ASSIGN_OR_RETURN(std::unique_ptr<Call> call, daemon->Start("Reserve", patience));
    v1::ReserveRequest request;
    request.set_name(stats.name);
    if (step) request.set_step(*step);
    call->Write(request, false);
    pins_.push_back({rank, stats.name, daemon, std::move(call)});
  }
  Stopwatch since_progress;
  for (auto pause = kFirstPoll;; pause = std::min(2 * pause, kWaitSlice)) {
    for (Pin& pin : pins_) {
      if (pin.pinned) continue;
      const int64_t before = pin.step;
      if (pin.id != 0) pin.call->Write(v1::ReserveRequest(), false);
      const absl::Status status = ReadAnswer(pin, family.members.front().stats.run_id);
      if (absl::IsOutOfRange(status)) return Outcome::kMissed;
      if (absl::IsAborted(status) || absl::IsNotFound(status)) return Outcome::kStalled;
      EMA_RETURN_IF_ERROR(status);
      if (!pin.pinned && pin.state != RunState::kRunning) return Outcome::kStalled;
      if (pin.step != before) since_progress = Stopwatch();
    }
    if (std::ranges::all_of(pins_, &Pin::pinned)) break;
    if (out_of_time() || (may_stall && since_progress.Seconds() > kPauseSeconds)) {
      return Outcome::kStalled;
    }
    if (patience.check_interrupt) EMA_RETURN_IF_ERROR(patience.check_interrupt());
    std::this_thread::sleep_for(pause);
  }
  const auto is_level = [&](const Pin& pin) { return pin.step == pins_.front().step; };
  return !step || std::ranges::all_of(pins_, is_level) ? Outcome::kPinned : Outcome::kMissed;
}

absl::StatusOr<std::unique_ptr<ReservedStep>> ReservedStep::Make(Daemons daemons,
                                                                 const std::string& name,
                                                                 const Wish& wish,
                                                                 const Patience& patience) {
  std::unique_ptr<ReservedStep> self(new ReservedStep());
  const Stopwatch time;
  const auto out_of_time = [&] { return time.Seconds() >= wish.timeout; };
  for (int64_t lead = 0, tries = 0;; ++tries) {
    EMA_ASSIGN_OR_RETURN(const Family family, FindFamily(daemons, name, patience));
    EMA_RETURN_IF_ERROR(family.CheckComplete());
    std::optional<int64_t> step;
    if (!wish.mixed_steps) {
      const absl::StatusOr<int64_t> aim = Aim(family, wish.step, lead);
      EMA_RETURN_IF_ERROR(AboutModel(aim.status(), name));
      step = *aim;
    }
    if (tries > 0 && out_of_time()) {
      return AboutModel(TimedOut(family, step.value_or(0), wish.timeout), name);
    }
    EMA_ASSIGN_OR_RETURN(const Outcome outcome,
                         self->Try(family, step, !wish.step && lead > 0, out_of_time, patience));
    const bool is_the_one = !wish.step || self->pins_.front().step == *wish.step;
    if (outcome == Outcome::kPinned && is_the_one) return self;
    if (wish.step && outcome != Outcome::kStalled) {
      return AboutModel(
          StepError("step ", *wish.step,
                    " has passed, and no reader holds it; an archived step takes a sigma_rel"),
          name);
    }
    lead = outcome == Outcome::kMissed ? 2 * std::min<int64_t>(lead, 1 << 20) + 1 : 0;
  }
}

}  // namespace ema
