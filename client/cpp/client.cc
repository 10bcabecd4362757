#include "ema/client.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "absl/strings/match.h"
#include "client/cpp/channel.h"
#include "client/cpp/pull.h"
#include "common/status.h"
#include "common/stopwatch.h"
#include "common/wire.h"
#include "ema/v1/service.pb.h"

namespace ema {
namespace {

Patience PatienceOf(const ClientOptions& options) {
  return {options.timeout, options.check_interrupt};
}

absl::Status CheckTimeout(double seconds) {
  if (seconds >= 0) return absl::OkStatus();
  return InvalidError("a timeout takes 0 or more seconds, not ", seconds);
}

// As against a daemon that is hung, or that answers with an error about the model.
bool IsInterruptedByRestart(const absl::Status& status) {
  return absl::IsUnavailable(status) && !IsTimeout(status) &&
         !absl::StartsWith(status.message(), "model \"");
}

// Waits until a track's status is one that is wanted, through times with no daemon or no model.
class StatusWait {
 public:
  using Wanted = absl::FunctionRef<bool(const RunStatus&)>;

  StatusWait(Channel& channel, const ClientOptions& options, const std::string& name,
             const std::string& track, int64_t min_step)
      : channel_(channel), options_(options) {
    request_.set_name(name);
    request_.set_track(track);
    request_.set_min_step(min_step);
  }

  // Gives up after `timeout` seconds in all, or `longest_outage` seconds with no daemon.
  absl::StatusOr<RunStatus> Until(Wanted wanted, double timeout, double longest_outage) {
    const Stopwatch total;
    const auto check = [&]() -> absl::Status {
      if (options_.check_interrupt) EMA_RETURN_IF_ERROR(options_.check_interrupt());
      // Even a timeout of 0 leaves the daemon a moment for its first answer.
      const double limit = seen_ || !lost_.ok() ? timeout : std::max(timeout, kFirstAnswerSeconds);
      return total.Seconds() < limit ? absl::OkStatus() : TimedOut(timeout);
    };
    while (true) {
      absl::StatusOr<RunStatus> status = Listen(wanted, {kForever, check});
      if (!absl::IsUnavailable(status.status()) || timed_out_) return status;
      if (lost_.ok()) outage_ = Stopwatch();
      lost_ = status.status();
      if (outage_.Seconds() >= longest_outage) return lost_;
      EMA_RETURN_IF_ERROR(check());
      std::this_thread::sleep_for(kWaitSlice);
    }
  }

 private:
  static constexpr double kFirstAnswerSeconds = 1;

  absl::StatusOr<RunStatus> Listen(Wanted wanted, Patience patience) {
    EMA_ASSIGN_OR_RETURN(const std::unique_ptr<Call> call,
                         channel_.Start("Watch", std::move(patience)));
    call->Write(request_, true);
    for (v1::WatchResponse message; call->Read(message);) {
      lost_ = absl::OkStatus();
      seen_ = RunStatus{message.run_id(), FromWire(message.state()).value_or(RunState::kRunning),
                        message.step(), message.daemon_id()};
      if (wanted(*seen_)) return *seen_;
    }
    EMA_RETURN_IF_ERROR(call->Finish());
    return absl::UnavailableError("the daemon ended the watch");
  }

  absl::Status TimedOut(double timeout) {
    timed_out_ = true;
    std::string reason = "the daemon does not answer";
    if (!lost_.ok()) {
      reason = std::string(lost_.message());
    } else if (seen_ && seen_->run_id.empty()) {
      reason = "no model of this name is registered";
    } else if (seen_ && seen_->state != RunState::kRunning) {
      reason = absl::StrCat("its run ", RunStateName(seen_->state), " at step ", seen_->step);
    } else if (seen_) {
      reason = "its run is not that far yet";
    }
    return AboutModel(absl::UnavailableError(absl::StrCat("waited ", timeout, " s for step ",
                                                          request_.min_step(), ", but ", reason)),
                      request_.name());
  }

  Channel& channel_;
  const ClientOptions& options_;
  v1::WatchRequest request_;
  std::optional<RunStatus> seen_;
  absl::Status lost_;
  Stopwatch outage_;
  bool timed_out_ = false;
};

absl::StatusOr<std::vector<ModelStats>> FetchStats(Channel& channel, const ClientOptions& options,
                                                   const std::string& name) {
  v1::StatsRequest request;
  request.set_name(name);
  v1::StatsResponse response;
  EMA_RETURN_IF_ERROR(channel.Unary("Stats", request, response, PatienceOf(options)));
  std::vector<ModelStats> models;
  for (const v1::ModelStats& message : response.models()) {
    EMA_ASSIGN_OR_RETURN(models.emplace_back(), FromWire(message));
  }
  return models;
}

absl::StatusOr<std::vector<Durable>> RequestCheckpoint(Channel& channel,
                                                       const ClientOptions& options,
                                                       const std::string& name) {
  v1::CheckpointRequest request;
  request.set_name(name);
  v1::CheckpointResponse response;
  EMA_RETURN_IF_ERROR(
      channel.Unary("Checkpoint", request, response, channel.WhileHealthy(PatienceOf(options))));
  std::vector<Durable> models;
  for (const auto& model : response.models()) {
    models.push_back({model.name(), model.step(), model.bytes()});
  }
  return models;
}

}  // namespace

Client::Client(ClientOptions options, std::shared_ptr<Channel> channel)
    : options_(std::move(options)), channel_(std::move(channel)) {}

absl::StatusOr<Client> Client::Create(ClientOptions options) {
  if (!(options.timeout > 0)) {
    return InvalidError("timeout must be above 0 seconds, not ", options.timeout);
  }
  EMA_ASSIGN_OR_RETURN(const Address address, ResolveAddress(options.address));
  EMA_ASSIGN_OR_RETURN(std::shared_ptr<Channel> channel,
                       Channel::Create(address, options.credentials));
  return Client(std::move(options), std::move(channel));
}

const std::string& Client::address() const { return channel_->address().text; }

absl::StatusOr<Snapshot> Client::GetSnapshot(const std::string& name,
                                             const SnapshotOptions& options) const {
  EMA_RETURN_IF_ERROR(ValidateName("model", name));
  const auto pull = [&] {
    return Pull(*channel_, name, options.selection, PatienceOf(options_), options.tracker_id);
  };
  if (!options.min_step) return pull();

  const int64_t min_step = *options.min_step;
  const double timeout = options.timeout.value_or(options_.timeout);
  EMA_RETURN_IF_ERROR(CheckTimeout(timeout));
  const auto reached = [&](const RunStatus& status) {
    return !status.run_id.empty() && status.step >= min_step;
  };
  while (true) {
    StatusWait wait(*channel_, options_, name, options.selection.track, min_step);
    EMA_RETURN_IF_ERROR(wait.Until(reached, timeout, kForever).status());
    absl::StatusOr<Snapshot> snapshot = pull();
    if (IsInterruptedByRestart(snapshot.status())) continue;
    // It is behind only if the model was replaced or restored in between.
    if (!snapshot.ok() || snapshot->step() >= min_step) return snapshot;
  }
}

absl::StatusOr<Watcher> Client::Watch(const std::string& name, WatchOptions options) const {
  EMA_RETURN_IF_ERROR(ValidateName("model", name));
  if (options.every < 1) return InvalidError("every must be 1 or more, not ", options.every);
  EMA_RETURN_IF_ERROR(CheckTimeout(options.timeout));
  RunStatus ignored;
  if (options.ignore_finished) {
    const absl::StatusOr<RunStatus> now =
        StatusWait(*channel_, options_, name, options.selection.track, 0)
            .Until([](const RunStatus& /*any*/) { return true; }, options_.timeout, 0);
    if (!now.ok() && !absl::IsUnavailable(now.status())) return now.status();
    if (now.ok() && now->state != RunState::kRunning) ignored = *now;
  }
  return Watcher(*this, name, std::move(options), std::move(ignored));
}

absl::StatusOr<ModelStats> Client::Stats(const std::string& name) const {
  EMA_RETURN_IF_ERROR(ValidateName("model", name));
  EMA_ASSIGN_OR_RETURN(std::vector<ModelStats> models, FetchStats(*channel_, options_, name));
  if (models.size() != 1) return absl::InternalError("the daemon sent no stats");
  return std::move(models.front());
}

absl::StatusOr<std::vector<ModelStats>> Client::Stats() const {
  return FetchStats(*channel_, options_, "");
}

absl::StatusOr<std::vector<std::string>> Client::Models() const {
  v1::ListResponse response;
  EMA_RETURN_IF_ERROR(channel_->Unary("List", v1::ListRequest(), response, PatienceOf(options_)));
  return std::vector<std::string>(response.names().begin(), response.names().end());
}

absl::StatusOr<Durable> Client::Checkpoint(const std::string& name) const {
  EMA_RETURN_IF_ERROR(ValidateName("model", name));
  EMA_ASSIGN_OR_RETURN(std::vector<Durable> models, RequestCheckpoint(*channel_, options_, name));
  if (models.size() != 1) return absl::InternalError("the daemon named no checkpoint");
  return std::move(models.front());
}

absl::StatusOr<std::vector<Durable>> Client::Checkpoint() const {
  return RequestCheckpoint(*channel_, options_, "");
}

absl::Status Client::Delete(const std::string& name, bool checkpoints) const {
  EMA_RETURN_IF_ERROR(ValidateName("model", name));
  v1::DeleteRequest request;
  request.set_name(name);
  request.set_checkpoints(checkpoints);
  v1::DeleteResponse response;
  // It waits for a checkpoint that is being written.
  return channel_->Unary("Delete", request, response, channel_->WhileHealthy(PatienceOf(options_)));
}

absl::Status Client::Health() const { return channel_->CheckHealth(PatienceOf(options_)); }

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
    StatusWait wait(*client_.channel_, client_.options_, name_, options_.selection.track,
                    Target(last_ ? last_->run_id : ""));
    const double patience = client_.options_.timeout;
    EMA_ASSIGN_OR_RETURN(const RunStatus status,
                         wait.Until(is_news, options_.timeout, last_ ? patience : kForever));
    if (status.run_id.empty()) {
      // A new daemon gets the run from its trainer.
      const auto is_back = [](const RunStatus& now) { return !now.run_id.empty(); };
      if (status.daemon_id != last_->daemon_id) {
        const absl::Status back = wait.Until(is_back, patience, patience).status();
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
