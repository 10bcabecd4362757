// emad: the daemon that owns the shadow weights.

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <filesystem>
#include <functional>
#include <iostream>
#include <string>
#include <utility>

#include "common/base/release.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/cuda/gpu.h"
#include "common/os/process_limits.h"
#include "common/os/thread_pool.h"
#include "common/protocol/address.h"
#include "server/compute/chore.h"
#include "server/compute/kernel.h"
#include "server/compute/libtorch/libtorch.h"
#include "server/daemon/detach.h"
#include "server/daemon/group.h"
#include "server/daemon/loader.h"
#include "server/daemon/options/options.h"
#include "server/daemon/process.h"
#include "server/daemon/socket_claim.h"
#include "server/log/log.h"
#include "server/metrics/endpoint.h"
#include "server/metrics/exposition.h"
#include "server/rpc/connections/fd_server.h"
#include "server/rpc/service/service.h"
#include "server/storage/checkpoint/checkpointer.h"

namespace ema {
namespace {

constexpr int kGpuFailedExit = 4;
constexpr int kCheckpointFailedExit = 5;
// Beside those of the update and gRPC's: one each for the fd socket, the disk and the like, and for
// the first calls.
constexpr int kOwnThreads = 12;
// A shorter period would have a busy daemon spin.
constexpr double kLeastIdleSeconds = 0.1;

// Threads inherit the mask, so that the signals reach AwaitStop alone.
sigset_t BlockStopSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);  // A checkpoint that grows too large fails, as on a full disk.
  return signals;
}

// Returns the reason to stop. `activity` is nothing while the daemon is in use, and otherwise a
// number that changes with every call that is served.
const char* AwaitStop(const sigset_t& signals, double idle_seconds,
                      absl::FunctionRef<std::optional<uint64_t>()> activity) {
  const auto nanoseconds = static_cast<int64_t>(std::max(idle_seconds, kLeastIdleSeconds) * 1e9);
  const timespec period{nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
  while (true) {
    const std::optional<uint64_t> before = activity();
    const int signal = sigtimedwait(&signals, nullptr, idle_seconds > 0 ? &period : nullptr);
    if (signal > 0) return signal == SIGTERM ? "SIGTERM" : "SIGINT";
    if (errno == EAGAIN && before && activity() == before) return "idle";
  }
}

// Absolute, since a detached daemon leaves its working folder.
std::string StateDir(const Options& options, const Address& address) {
  std::error_code ignored;
  const std::filesystem::path path = std::filesystem::absolute(
      options.state_dir.empty() ? DefaultStateDir(address) : options.state_dir, ignored);
  return path.has_filename() ? path : path.parent_path();
}

// Logs the certificates that have expired or are about to: now, and then once a day until the
// result is destroyed. `access` outlives that.
std::unique_ptr<Chore> StartExpiryLog(const Access& access) {
  if (!access.uses_tls()) return nullptr;
  const auto log = [&access] {
    for (const std::string& warning : access.ExpiryWarnings()) {
      Log(LogLevel::kWarning, "certificate_expiry", {{"warning", warning}});
    }
  };
  log();
  auto daily = std::make_unique<Chore>(kExpiryCheckPeriod, [log](bool at_start) {
    if (!at_start) log();
    return true;
  });
  daily->Request();
  return daily;
}

// Where the daemon listens, and for whom.
struct Entrance {
  Group group;
  Address address;
  Access access;
};

absl::StatusOr<Entrance> Prepare(const Options& options) {
  if (options.no_checkpoints && options.checkpoints.read_only) {
    return InvalidError("--read-only with --no-checkpoints would have nothing to serve");
  }
  EMA_RETURN_IF_ERROR(PrepareLibTorch());
  EMA_ASSIGN_OR_RETURN(Group group, Group::Adopt(options.group));
  EMA_ASSIGN_OR_RETURN(Address address, ResolveAddress(options.listen));
  EMA_ASSIGN_OR_RETURN(Access access, Access::Load(options.access, address));
  return Entrance{std::move(group), std::move(address), std::move(access)};
}

absl::Status NoDevice(const Options& options, const absl::Status& why) {
  return InvalidError("device ", Quoted(options.device), " is not available: ", why.message());
}

// Finds what would stop a start here, but takes no address, folder or GPU.
absl::Status Check(const Options& options) {
  EMA_ASSIGN_OR_RETURN(const Entrance entrance, Prepare(options));
  for (const std::string& warning : entrance.access.ExpiryWarnings()) {
    std::cerr << "emad: warning: " << warning << '\n';
  }
  if (options.device == "cpu") return absl::OkStatus();
  const absl::Status found = cuda::FindGpu(options.device).status();
  return found.ok() ? found : NoDevice(options, found);
}

// Returns the exit status, unless it cannot start.
absl::StatusOr<int> Serve(const Options& options) {
  EMA_ASSIGN_OR_RETURN(const Entrance entrance, Prepare(options));
  const auto& [group, address, access] = entrance;
  const std::string state_dir = StateDir(options, address);
  EMA_RETURN_IF_ERROR(group.ShareFolder(state_dir));
  Fd parent;
  if (options.detach) {
    EMA_ASSIGN_OR_RETURN(parent, Detach(PrepareLogFile(state_dir, address)));
  }
  for (const std::string& name : options.unknown_variables) {
    Log(LogLevel::kWarning, "unknown_variable", {{"name", name}});
  }
  for (const std::string& warning : options.warnings) {
    Log(LogLevel::kWarning, "doubtful_option", {{"warning", warning}});
  }
  const sigset_t signals = BlockStopSignals();
  ConfigureProcess();
  EMA_RETURN_IF_ERROR(PrepareThreads(options.threads + GrpcThreads() + kOwnThreads));
  YieldToTrainer();
  const std::unique_ptr<Chore> expiry_log = StartExpiryLog(access);

  std::atomic<bool> was_asked = false;
  std::atomic<bool> gpu_failed = false;
  const auto on_failure = [&](const absl::Status& failure) {
    Log(LogLevel::kError, "gpu_failed", {{"error", failure.message()}});
    gpu_failed = true;
    kill(getpid(), SIGTERM);
  };
  Devices devices(options.device, options.threads, on_failure, options.max_memory);
  const absl::StatusOr<Placement> placement = Placement::On(devices, "");
  if (!placement.ok()) return NoDevice(options, placement.status());
  std::unique_ptr<SocketClaim> claim;
  Registry registry(devices, options.limits);
  CheckpointOptions checkpoints = options.checkpoints;
  (options.no_checkpoints ? checkpoints.unused_folder : checkpoints.folder) = state_dir;
  checkpoints.prepare_folder = [&] {
    EMA_RETURN_IF_ERROR(entrance.group.ShareFolder(state_dir));
    // A detached daemon's log has gone with the folder.
    return options.detach ? LogTo(PrepareLogFile(state_dir, entrance.address)) : absl::OkStatus();
  };
  Checkpointer checkpointer(registry, RealFileSystem(), checkpoints);
  Connections connections(registry, access);
  std::unique_ptr<FdServer> fd_server;
  EMA_RETURN_IF_ERROR(group.BeforeListening(address));
  if (address.is_local()) {
    EMA_ASSIGN_OR_RETURN(claim, SocketClaim::Take(address));
    EMA_ASSIGN_OR_RETURN(fd_server, FdServer::Start(address.fd_socket_path(), connections));
  }
  Options in_force = options;
  in_force.state_dir = state_dir;
  const DaemonHooks hooks{ClientVariables(), std::bind_front(IgnoredVariables, in_force), [&] {
                            was_asked = true;
                            kill(getpid(), SIGTERM);
                          }};
  EMA_ASSIGN_OR_RETURN(GrpcServer::Running server,
                       GrpcServer::Start(address, registry, connections, checkpointer, hooks));
  EMA_RETURN_IF_ERROR(group.ShareSockets(address));
  std::unique_ptr<MetricsEndpoint> metrics;
  if (!options.metrics_listen.empty()) {
    const auto text = [&] { return MetricsText(registry, checkpointer); };
    EMA_ASSIGN_OR_RETURN(metrics, MetricsEndpoint::Start(options.metrics_listen, text));
  }
  EMA_RETURN_IF_ERROR(checkpointer.Start(options.threads));
  // A log that cannot be rotated is still of use.
  if (options.detach && checkpointer.enabled()) {
    RotateLog(PrepareLogFile(state_dir, address)).IgnoreError();
  }
  server->BeginServing();
  Log(LogLevel::kInfo, "listening",
      {{"address", server->address()},
       {"pid", getpid()},
       {"access", access.Summary()},
       {"max_memory", options.max_memory},
       {"version", Release()},
       {"metrics", metrics ? metrics->address() : "none"},
       {"device", placement->device().name()},
       {"kernel", KernelTarget()},
       {"threads", options.threads},
       {"state_dir", checkpointer.enabled() ? state_dir : "none"}});
  ReportReady(std::move(parent));

  const auto activity = [&] { return connections.empty() ? server->CallsIfQuiet() : std::nullopt; };
  // Leaving must lose no average, and a client may come while they are written.
  const auto can_leave = [&] {
    const std::optional<uint64_t> before = activity();
    const bool safe = checkpointer.enabled() ? checkpointer.SaveAll(registry.Resident()).ok()
                                             : registry.Resident().empty();
    return safe && before && activity() == before;
  };
  absl::string_view reason;
  do {
    reason = AwaitStop(signals, options.idle_exit_seconds, activity);
  } while (reason == "idle" && !can_leave());
  if (was_asked) reason = "asked";
  Log(LogLevel::kInfo, "stopping",
      {{"reason", gpu_failed ? "gpu_failed" : reason}, {"models", registry.All().size()}});
  checkpointer.Interrupt();
  server.reset();
  fd_server.reset();
  const bool saved = checkpointer.SaveAtStop().ok();
  if (gpu_failed) return kGpuFailedExit;
  return saved ? 0 : kCheckpointFailedExit;
}

}  // namespace
}  // namespace ema

int EmadMain(int argc, char** argv) {
  ema::Options options;
  if (const std::optional<int> exit = ema::ParseOptions(argc, argv, options)) return *exit;
  if (options.only_check) {
    const absl::Status checked = ema::Check(options);
    if (checked.ok()) return 0;
    std::cerr << "emad: it would not start here: " << ema::Printable(checked.message()) << '\n';
    return 1;
  }

  ema::StartLog(options.log_level, options.log_format);
  const absl::StatusOr<int> served = ema::Serve(options);
  if (served.ok()) {
    ema::Log(ema::LogLevel::kInfo, "stopped");
    return *served;
  }
  const absl::Status& status = served.status();
  ema::Log(ema::LogLevel::kError, "cannot_start",
           {{"error", status.message()}, {"options", options.origins}});
  return absl::IsAlreadyExists(status) ? ema::kAddressInUseExit : 1;
}
