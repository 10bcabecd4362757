#include "client/cpp/reader/status_wait.h"

#include <algorithm>
#include <utility>

#include "common/base/reason.h"
#include "common/base/status.h"
#include "common/protocol/wire/wire.h"
#include "common/tensor/shards.h"
#include "ema/v1/service.pb.h"

namespace ema {

absl::Status CheckTimeout(double seconds) {
  if (seconds >= 0) return absl::OkStatus();
  return InvalidError("a timeout takes 0 or more seconds, not ", seconds);
}

bool IsInterruptedByRestart(const absl::Status& status) {
  return absl::IsUnavailable(status) && !IsTimeout(status) && !Has(status, kAboutModel);
}

StatusWait::StatusWait(Daemons daemons, const ClientOptions& options, std::string name,
                       std::string track, int64_t min_step)
    : daemons_(daemons),
      options_(options),
      name_(std::move(name)),
      track_(std::move(track)),
      min_step_(min_step) {}

absl::StatusOr<RunStatus> StatusWait::Until(Wanted wanted, double timeout, double longest_outage) {
  const Stopwatch total;
  const auto check = [&]() -> absl::Status {
    if (options_.check_interrupt) EMA_RETURN_IF_ERROR(options_.check_interrupt());
    const double limit = seen_ || !lost_.ok() ? timeout : std::max(timeout, kFirstAnswerSeconds);
    return total.Seconds() < limit ? absl::OkStatus() : TimedOut(timeout);
  };
  const Patience patience{kForever, check};
  while (true) {
    absl::Status status = daemons_[0]->Reconnecting([&] { return Listen(wanted, patience); });
    if (status.ok()) return *seen_;
    if (!absl::IsUnavailable(status) || timed_out_) return status;
    if (lost_.ok()) outage_ = Stopwatch();
    lost_ = status;
    if (outage_.Seconds() >= longest_outage) return lost_;
    EMA_RETURN_IF_ERROR(patience.Pause());
  }
}

absl::Status StatusWait::Listen(Wanted wanted, const Patience& patience) {
  if (daemons_.size() > 1) return Poll(wanted, patience);
  EMA_ASSIGN_OR_RETURN(std::unique_ptr<Call> call, daemons_[0]->Start("Watch", patience));
  v1::WatchRequest request;
  request.set_name(name_);
  request.set_track(track_);
  request.set_min_step(min_step_);
  call->Write(request, true);
  for (v1::WatchResponse message;;) {
    EMA_RETURN_IF_ERROR(call->Expect(message, "watch"));
    if (message.sharded()) {
      call.reset();
      return Poll(wanted, patience);
    }
    lost_ = absl::OkStatus();
    seen_ = RunStatus{message.run_id(), FromWire(message.state()).value_or(RunState::kRunning),
                      message.step(), message.daemon_id()};
    if (wanted(*seen_)) return absl::OkStatus();
  }
}

absl::Status StatusWait::Poll(Wanted wanted, const Patience& patience) {
  while (true) {
    const absl::StatusOr<Family> family =
        FindFamily(daemons_, name_, {options_.timeout, patience.check_interrupt});
    if (!absl::IsNotFound(family.status())) EMA_RETURN_IF_ERROR(family.status());
    lost_ = absl::OkStatus();
    EMA_ASSIGN_OR_RETURN(seen_, family.ok() ? family->Status(track_) : RunStatus{});
    // There is no telling whether a daemon is new, so a model that is gone gets time to come back.
    if (seen_->run_id.empty()) seen_->daemon_id = 1;
    if (wanted(*seen_)) return absl::OkStatus();
    const ModelStats sum = family.ok() ? family->Summary() : ModelStats();
    shortfall_.clear();
    if (!sum.late_ranks.empty())
      shortfall_ = absl::StrCat("; the last is ", RanksText(sum.late_ranks));
    if (!sum.missing_ranks.empty()) {
      shortfall_ = absl::StrCat("this client's daemons lack ", RanksText(sum.missing_ranks));
    }
    EMA_RETURN_IF_ERROR(patience.Pause());
  }
}

absl::Status StatusWait::TimedOut(double timeout) {
  timed_out_ = true;
  std::string reason = "the daemon does not answer";
  if (!lost_.ok()) {
    reason = std::string(lost_.message());
  } else if (seen_ && seen_->run_id.empty()) {
    reason = shortfall_.empty() ? "no model of this name is registered" : shortfall_;
  } else if (seen_ && seen_->state != RunState::kRunning) {
    reason = absl::StrCat("its run ", RunStateName(seen_->state), " at step ", seen_->step,
                          ", and no other has begun", shortfall_);
  } else if (seen_) {
    reason = "its run is not that far yet" + shortfall_;
  }
  return AboutModel(absl::UnavailableError(absl::StrCat("waited ", timeout, " s for step ",
                                                        min_step_, ", but ", reason)),
                    name_);
}

}  // namespace ema
