// The calls of a Client that are about its daemons and their disks.

#include <algorithm>
#include <filesystem>
#include <iostream>
#include <map>
#include <tuple>
#include <utility>

#include "client/cpp/connection/warning.h"
#include "client/cpp/launch/autostart.h"
#include "client/cpp/shards/family.h"
#include "common/base/status.h"
#include "common/protocol/fd_socket.h"
#include "common/protocol/wire/wire.h"
#include "common/tensor/shards.h"
#include "ema/client.h"
#include "ema/v1/service.pb.h"

namespace ema {
namespace {

// What comes before a call gives a hung daemon no longer than this. The call has its own timeout.
constexpr double kGlanceSeconds = 1;

void AddPart(const StoredRun& part, StoredRun& whole) {
  if (std::ranges::count(whole.parts, part.name) == 0) whole.parts.push_back(part.name);
  whole.standing = std::min(whole.standing, part.standing);
  whole.state = Worse(whole.state, part.state);
  whole.step = std::min(whole.step, part.step);
  whole.bytes += part.bytes;
  whole.age_seconds = std::min(whole.age_seconds, part.age_seconds);
  whole.live |= part.live;
  whole.kept |= part.kept;
  whole.since = std::max(whole.since, part.since);
}

// Returns once the daemon has written its last checkpoint, as far as that can be seen from here.
absl::Status StopDaemon(Channel& daemon, bool force, const ClientOptions& options) {
  const Patience patience = PatienceOf(options);
  EMA_RETURN_IF_ERROR(daemon.CheckHealth(patience));
  EMA_ASSIGN_OR_RETURN(const std::unique_ptr<Call> attachment, daemon.Start("Attach", patience));
  v1::AttachResponse attached;
  EMA_RETURN_IF_ERROR(attachment->Expect(attached, "connection"));
  v1::StopRequest request;
  request.set_force(force);
  v1::StopResponse response;
  EMA_RETURN_IF_ERROR(daemon.Unary("Stop", request, response, daemon.WhileAtWork(patience)));
  attachment->Read(attached);  // It ends with the daemon's calls.
  const Address& address = daemon.address();
  // A daemon removes that socket last of all, and one that listens now is the next.
  absl::Status gone = Await(patience, [&] {
    std::this_thread::sleep_for(kWaitSlice / 5);
    std::error_code ignored;
    return !address.is_local() || !std::filesystem::exists(address.fd_socket_path(), ignored) ||
           daemon.CheckHealth({kGlanceSeconds}).ok();
  });
  if (!IsTimeout(gone)) return gone;
  return absl::UnavailableError(absl::StrCat("the daemon at ", address.text, " is stopping, and ",
                                             "has not written its last checkpoints within ",
                                             patience.timeout, " s"));
}

}  // namespace

absl::Status Client::Reach() const {
  if (!options_.autostart) return absl::OkStatus();
  const Patience glance{std::min(options_.timeout, kGlanceSeconds), options_.check_interrupt};
  for (const std::shared_ptr<Channel>& daemon : daemons_) {
    if (!daemon->address().is_default) continue;
    absl::Status health = daemon->CheckHealth(glance);
    if (absl::IsCancelled(health)) return health;
    if (!absl::IsUnavailable(health) || IsTimeout(health) || !HasStoredRuns(daemon->address())) {
      continue;
    }
    EMA_ASSIGN_OR_RETURN(const std::string started,
                         EnsureDaemon(*daemon, options_.daemon_program, PatienceOf(options_)));
    if (!started.empty()) std::cerr << absl::StrCat("ema-sidecar: ", started, "\n");
    *has_compared_ = false;
  }
  if (has_compared_->exchange(true)) return absl::OkStatus();
  for (const std::shared_ptr<Channel>& daemon : daemons_) {
    const auto ignored = ema::IgnoredVariables(*daemon, glance);
    if (ignored.ok()) {
      for (const auto& entry : *ignored) PrintWarningOnce(entry.second);
    } else if (absl::IsCancelled(ignored.status())) {
      return ignored.status();
    } else if (absl::IsUnavailable(ignored.status()) && !IsTimeout(ignored.status())) {
      *has_compared_ = false;
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::map<std::string, std::string>> Client::IgnoredVariables() const {
  std::map<std::string, std::string> all;
  for (const std::shared_ptr<Channel>& daemon : daemons_) {
    EMA_ASSIGN_OR_RETURN(auto ignored, ema::IgnoredVariables(*daemon, PatienceOf(options_)));
    all.merge(ignored);
  }
  return all;
}

absl::StatusOr<std::vector<std::string>> Client::DiskWarnings() const {
  v1::DescribeRequest request;
  request.set_look_at_disk(true);
  std::vector<std::string> warnings;
  for (const std::shared_ptr<Channel>& daemon : daemons_) {
    v1::DescribeResponse response;
    EMA_RETURN_IF_ERROR(daemon->Ask("Describe", request, response, PatienceOf(options_)));
    if (!response.disk_warning().empty()) warnings.push_back(response.disk_warning());
  }
  return warnings;
}

absl::StatusOr<std::vector<StoredRun>> Client::Stored(const std::string& name) const {
  EMA_RETURN_IF_ERROR(Reach());
  v1::ListStoredRequest request;
  request.set_name(name);
  // By model and run. What is no run goes by its standing.
  std::map<std::tuple<std::string, std::string, Standing>, StoredRun> wholes;
  for (const std::shared_ptr<Channel>& daemon : daemons_) {
    const Address& address = daemon->address();
    if (address.is_default && !IsListening(address.path) && !HasStoredRuns(address)) continue;
    v1::ListStoredResponse response;
    EMA_RETURN_IF_ERROR(daemon->Ask("ListStored", request, response, PatienceOf(options_)));
    for (const v1::StoredRun& message : response.runs()) {
      EMA_ASSIGN_OR_RETURN(const StoredRun part, FromWire(message));
      StoredRun first = part;
      first.name = part.name == name ? name : ShardName::Parse(part.name).model;
      first.bytes = 0;
      const Standing kind = part.run_id.empty() ? part.standing : Standing::kCurrent;
      AddPart(part, wholes.try_emplace({first.name, part.run_id, kind}, first).first->second);
    }
  }
  std::vector<StoredRun> runs;
  runs.reserve(wholes.size());
  for (auto& entry : wholes) runs.push_back(std::move(entry.second));
  std::ranges::sort(runs, [](const StoredRun& a, const StoredRun& b) {
    return std::tie(a.name, a.standing, b.since) < std::tie(b.name, b.standing, a.since);
  });
  return runs;
}

absl::Status Client::Prune(const StoredRun& run) const {
  if (run.live || run.kept) {
    return AboutModel(MismatchError("its run is ", run.live ? "live" : "marked to be kept"),
                      run.name);
  }
  for (const std::shared_ptr<Channel>& daemon : daemons_) {
    for (const std::string& part : run.parts) {
      v1::PruneRequest request;
      request.set_name(part);
      request.set_run_id(run.run_id);
      v1::PruneResponse response;
      const absl::Status pruned = daemon->Ask("Prune", request, response, PatienceOf(options_));
      if (!absl::IsNotFound(pruned)) EMA_RETURN_IF_ERROR(pruned);  // Another daemon has that part.
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> Client::Stop(bool force) const {
  bool any = false;
  for (const std::shared_ptr<Channel>& daemon : daemons_) {
    if (daemon->address().is_default && !IsListening(daemon->address().path)) continue;
    EMA_RETURN_IF_ERROR(StopDaemon(*daemon, force, options_));
    any = true;
  }
  return any;
}

}  // namespace ema
