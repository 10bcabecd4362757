// Client::Watch.

#include <algorithm>
#include <utility>

#include "client/cpp/status_wait.h"
#include "common/status.h"

namespace ema {

absl::StatusOr<Watcher> Client::Watch(const std::string& name, WatchOptions options) const {
  EMA_RETURN_IF_ERROR(ValidateName("model", name));
  if (options.every < 1) return InvalidError("every must be 1 or more, not ", options.every);
  EMA_RETURN_IF_ERROR(CheckTimeout(options.timeout));
  RunStatus ignored;
  if (options.ignore_finished) {
    const absl::StatusOr<RunStatus> now =
        StatusWait(daemons_, options_, name, options.selection.track, 0)
            .Until([](const RunStatus& /*any*/) { return true; }, options_.timeout, 0);
    if (!now.ok() && !absl::IsUnavailable(now.status())) return now.status();
    if (now.ok() && now->state != RunState::kRunning) ignored = *now;
  }
  return Watcher(*this, name, std::move(options), std::move(ignored));
}

Watcher::Watcher(Client client, std::string name, WatchOptions options, RunStatus ignored)
    : client_(std::move(client)),
      name_(std::move(name)),
      options_(std::move(options)),
      ignored_(std::move(ignored)) {}

int64_t Watcher::Target(const std::string& run_id) const {
  const int64_t taken = last_ && last_->run_id == run_id ? last_->step : 0;
  return taken + std::min(options_.every, std::numeric_limits<int64_t>::max() - taken);
}

absl::StatusOr<std::optional<Snapshot>> Watcher::Next() {
  const auto is_news = [&](const RunStatus& status) {
    if (status.run_id.empty()) return last_.has_value();
    // Another run counts its steps from 0, so the wait has to begin again.
    if (last_ && status.run_id != last_->run_id) return true;
    if (status.state == RunState::kRunning) return status.step >= Target(status.run_id);
    return status.run_id != ignored_.run_id || status.step != ignored_.step;
  };
  while (!last_ || last_->state == RunState::kRunning) {
    StatusWait wait(client_.daemons_, client_.options_, name_, options_.selection.track,
                    Target(last_ ? last_->run_id : ""));
    const double patience = client_.options_.timeout;
    EMA_ASSIGN_OR_RETURN(const RunStatus status,
                         wait.Until(is_news, options_.timeout, last_ ? patience : kForever));
    if (status.run_id.empty()) {
      // A new daemon gets the run from its trainer.
      const auto is_back = [](const RunStatus& now) { return !now.run_id.empty(); };
      if (status.daemon_id != last_->daemon_id) {
        absl::Status back = wait.Until(is_back, patience, patience).status();
        if (back.ok()) continue;
        if (!absl::IsUnavailable(back)) return back;
      }
      return AboutModel(absl::NotFoundError("it was deleted, or its daemon was restarted"), name_);
    }
    if (last_ && status.run_id != last_->run_id) {
      last_.reset();
    } else if (last_ && status.step <= last_->step) {
      last_->state = status.state;
    } else {
      absl::StatusOr<Snapshot> snapshot = client_.GetSnapshot(name_, {options_.selection});
      // The daemon has ended meanwhile, and the next one may have only an older step so far.
      if (IsInterruptedByRestart(snapshot.status())) continue;
      EMA_RETURN_IF_ERROR(snapshot.status());
      if (snapshot->run_id == status.run_id && snapshot->step() < status.step) continue;
      last_ = RunStatus{snapshot->run_id, snapshot->state, snapshot->step(), status.daemon_id};
      return *std::move(snapshot);
    }
  }
  if (last_->state == RunState::kFinished) return std::nullopt;
  return AboutModel(
      absl::DataLossError(absl::StrCat("its trainer crashed after step ", last_->step)), name_);
}

}  // namespace ema
