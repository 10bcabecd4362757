// emad: the daemon that owns the shadow weights.

#include <sys/resource.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <filesystem>
#include <limits>
#include <map>
#include <string>
#include <utility>

#include "absl/strings/numbers.h"
#include "common/address.h"
#include "common/status.h"
#include "common/thread_pool.h"
#include "server/compute/kernel.h"
#include "server/compute/libtorch.h"
#include "server/detach.h"
#include "server/group.h"
#include "server/log.h"
#include "server/rpc/fd_server.h"
#include "server/rpc/service.h"
#include "server/socket_claim.h"
#include "server/storage/checkpointer.h"

namespace ema {
namespace {

// The update is bound by memory, which a few threads saturate. More would only crowd the trainer.
constexpr int kMostDefaultThreads = 8;
// The rest is for the daemon's own code and heap, and for whatever runs beside it.
constexpr int kDefaultMemoryPercent = 80;
constexpr int kGpuFailedExit = 4;
constexpr int kCheckpointFailedExit = 5;

struct Options {
  std::string listen;
  std::string state_dir;
  CheckpointOptions checkpoints;
  bool no_checkpoints = false;
  AccessOptions access;
  std::string group;
  Limits limits;
  int64_t max_memory = MemoryOfThisProcess() / 100 * kDefaultMemoryPercent;
  std::string device = "cpu";
  int threads = std::min(AvailableCpus(), kMostDefaultThreads);
  LogLevel log_level = LogLevel::kInfo;
  int idle_exit_seconds = 0;
  bool detach = false;
};

void AddCheckpointOptions(CLI::App& app, Options& options) {
  constexpr int kMost = 1'000'000'000;
  CheckpointOptions& checkpoints = options.checkpoints;
  app.add_option("--checkpoint-seconds", checkpoints.seconds,
                 "Checkpoint a model that has changed this often; 0 is never")
      ->check(CLI::Range(0, kMost))
      ->capture_default_str();
  app.add_option("--checkpoint-steps", checkpoints.steps,
                 "Checkpoint a model when it passes a multiple of this step (default: never)")
      ->check(CLI::Range(0, kMost));
  app.add_option("--checkpoint-keep", checkpoints.retention.checkpoints,
                 "How many of a model's newest checkpoints stay")
      ->check(CLI::Range(1, kMost))
      ->capture_default_str();
  app.add_option("--checkpoint-keep-runs", checkpoints.retention.runs,
                 "How many of a model's earlier runs keep their last checkpoint (default: all)")
      ->check(CLI::Range(1, kMost));
  app.add_flag("--no-checkpoints", options.no_checkpoints,
               "Restore and write nothing, so that the averages end with the daemon");
}

void AddOptions(CLI::App& app, Options& options) {
  const std::map<std::string, LogLevel> levels = {{"debug", LogLevel::kDebug},
                                                  {"info", LogLevel::kInfo},
                                                  {"warning", LogLevel::kWarning},
                                                  {"error", LogLevel::kError}};
  app.set_version_flag("--version", "emad " EMA_VERSION);
  app.add_option("--listen", options.listen,
                 "unix:PATH or HOST:PORT (default: $EMA_SIDECAR_ADDRESS, or a private socket)");
  app.add_option("--state-dir", options.state_dir,
                 "The folder for checkpoints, and for the log of a detached daemon (default: "
                 "$EMA_SIDECAR_STATE_DIR, or one for the address in ~/.local/state/ema-sidecar)");
  AddCheckpointOptions(app, options);
  app.add_option("--device", options.device,
                 "Where shadows live, unless a trainer says: cpu, cuda, cuda:N or a GPU's UUID")
      ->capture_default_str();
  app.add_option("--threads", options.threads, "Threads for the update")
      ->check(CLI::Range(1, 1024))
      ->capture_default_str();
  app.add_option_function<std::string>(
         "--log-level",
         [&options, levels](const std::string& name) { options.log_level = levels.at(name); },
         "The least level that is logged (default: info)")
      ->check(CLI::IsMember(levels));
  app.add_option("--idle-exit", options.idle_exit_seconds,
                 "Checkpoint and exit after this many seconds with no client (default: never)")
      ->check(CLI::Range(1, 1'000'000'000));
  app.add_flag("--detach", options.detach, "Run in the background, and log to the state folder");
}

// Takes the likes of "8GiB", "1.5GB" and "4096".
std::string AsBytes(std::string& text) {
  const std::map<std::string, double> units = {
      {"", 1},     {"B", 1},    {"KiB", 0x1p10}, {"MiB", 0x1p20}, {"GiB", 0x1p30}, {"TiB", 0x1p40},
      {"kB", 1e3}, {"KB", 1e3}, {"MB", 1e6},     {"GB", 1e9},     {"TB", 1e12}};
  const size_t digits = std::min(text.find_first_not_of("0123456789."), text.size());
  const auto unit = units.find(text.substr(digits));
  double bytes = 0;
  if (unit != units.end() && absl::SimpleAtod(text.substr(0, digits), &bytes))
    bytes *= unit->second;
  if (bytes < 1 || bytes > 0x1p62) return Quoted(text) + " is not a size, such as 8GiB or 500MB";
  text = absl::StrCat(static_cast<int64_t>(bytes));
  return "";
}

void AddLimitOptions(CLI::App& app, Options& options) {
  app.add_option("--max-memory", options.max_memory,
                 "Host memory for averages and snapshots, such as 8GiB (default: 80% of the "
                 "cgroup's or the machine's)")
      ->transform(CLI::Validator(AsBytes, ""))
      ->type_name("SIZE")
      ->group("Limits");
  const auto add = [&](Limit& limit, bool can_rise, const char* description) {
    const int64_t most = can_rise ? std::numeric_limits<int64_t>::max() : limit.value;
    const auto check = [most](std::string& text) {
      int64_t number = 0;
      if (!absl::SimpleAtoi(text, &number) || number < 1 || number > most) {
        return absl::StrCat(Quoted(text), " is not a number from 1 to ", most);
      }
      text = absl::StrCat(number);  // CLI11 would read 010 as octal.
      return std::string();
    };
    app.add_option(limit.flag, limit.value, description)
        ->transform(CLI::Validator(check, ""))
        ->capture_default_str()
        ->group("Limits");
  };
  Limits& limits = options.limits;
  add(limits.models, true, "Models");
  add(limits.tensors, true, "A model's tensors, aliases included");
  add(limits.tracks, false, "A model's tracks");
  add(limits.name_bytes, false, "The length of a model's or a track's name");
  add(limits.tensor_name_bytes, false, "The length of a tensor's name");
  add(limits.rank, false, "A tensor's dimensions");
  add(limits.snapshots, true, "Snapshots that readers hold");
  add(limits.connections, true, "Readers' connections and streams");
  add(limits.step_gap, true, "How far a push may be ahead of the one before it");
}

void AddAccessOptions(CLI::App& app, Options& options) {
  const auto add = [&](const char* flag, std::string& value, const char* description) {
    app.add_option(flag, value, description)->group("Access");
  };
  AccessOptions& access = options.access;
  add("--group", options.group, "A group that may use the sockets and the state folder");
  add("--token-file", access.token_file,
      "A file with the token that clients need (default: $EMA_SIDECAR_TOKEN_FILE, or the token in "
      "$EMA_SIDECAR_TOKEN)");
  add("--read-token-file", access.read_token_file,
      "The same for a token that can only read ($EMA_SIDECAR_READ_TOKEN_FILE, "
      "$EMA_SIDECAR_READ_TOKEN)");
  add("--tls-cert", access.tls_cert, "A PEM file with the daemon's certificate chain");
  add("--tls-key", access.tls_key, "A PEM file with its key");
  add("--tls-client-ca", access.tls_client_ca,
      "A PEM file of authorities. Clients need a certificate from one of them");
  app.add_flag("--insecure", access.insecure,
               "Allow a TCP address beyond loopback, where anyone who reaches it has full access")
      ->group("Access");
}

// Each buffer is a file descriptor, and the usual soft limit is 1024.
void RaiseFileLimit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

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
const char* AwaitStop(const sigset_t& signals, int idle_seconds,
                      absl::FunctionRef<std::optional<uint64_t>()> activity) {
  const timespec period{idle_seconds, 0};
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

// Returns the exit status, unless it cannot start.
absl::StatusOr<int> Serve(const Options& options) {
  EMA_ASSIGN_OR_RETURN(const Group group, Group::Adopt(options.group));
  EMA_ASSIGN_OR_RETURN(const Address address, ResolveAddress(options.listen));
  EMA_ASSIGN_OR_RETURN(const Access access, Access::Load(options.access, address));
  const std::string state_dir = StateDir(options, address);
  EMA_RETURN_IF_ERROR(group.ShareFolder(state_dir));
  Fd parent;
  if (options.detach) {
    EMA_RETURN_IF_ERROR(CreateFolder(state_dir));
    EMA_ASSIGN_OR_RETURN(parent, Detach(LogFileIn(state_dir)));
  }
  const sigset_t signals = BlockStopSignals();
  RaiseFileLimit();
  YieldToTrainer();
  ConfigureLibTorch();

  std::atomic<bool> gpu_failed = false;
  const auto on_failure = [&](const absl::Status& failure) {
    Log(LogLevel::kError, "gpu_failed", {{"error", failure.message()}});
    gpu_failed = true;
    kill(getpid(), SIGTERM);
  };
  Devices devices(options.device, options.threads, on_failure, options.max_memory);
  const absl::StatusOr<Placement> placement = devices.Find("");
  if (!placement.ok()) {
    return InvalidError("device ", Quoted(options.device),
                        " is not available: ", placement.status().message());
  }
  std::unique_ptr<SocketClaim> claim;
  Registry registry(devices, options.limits);
  CheckpointOptions checkpoints = options.checkpoints;
  if (!options.no_checkpoints) checkpoints.folder = state_dir;
  Checkpointer checkpointer(registry, RealFileSystem(), checkpoints);
  Connections connections(registry, access);
  std::unique_ptr<FdServer> fd_server;
  EMA_RETURN_IF_ERROR(group.BeforeListening(address));
  if (address.is_local()) {
    EMA_ASSIGN_OR_RETURN(claim, SocketClaim::Take(address));
    EMA_ASSIGN_OR_RETURN(fd_server, FdServer::Start(address.fd_socket_path(), connections));
  }
  EMA_ASSIGN_OR_RETURN(std::unique_ptr<GrpcServer> server,
                       GrpcServer::Start(address, registry, connections, checkpointer));
  EMA_RETURN_IF_ERROR(group.ShareSockets(address));
  EMA_RETURN_IF_ERROR(checkpointer.Start(options.threads));
  server->BeginServing();
  Log(LogLevel::kInfo, "listening",
      {{"address", server->address()},
       {"pid", getpid()},
       {"access", access.Summary()},
       {"max_memory", options.max_memory},
       {"version", EMA_VERSION},
       {"device", placement->shadow().name()},
       {"kernel", KernelTarget()},
       {"threads", options.threads},
       {"state_dir", checkpointer.enabled() ? state_dir : "none"}});
  ReportReady(std::move(parent));

  const auto activity = [&] { return connections.empty() ? server->CallsIfQuiet() : std::nullopt; };
  // Leaving must lose no average, and a client may come while they are written.
  const auto can_leave = [&] {
    const std::optional<uint64_t> before = activity();
    const bool safe = checkpointer.enabled() ? checkpointer.SaveAll().ok() : registry.All().empty();
    return safe && before && activity() == before;
  };
  absl::string_view reason;
  do {
    reason = AwaitStop(signals, options.idle_exit_seconds, activity);
  } while (reason == "idle" && !can_leave());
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

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): CLI11_PARSE catches them.
  CLI::App app("Keeps exponential moving averages of the weights that trainers push.", "emad");
  ema::Options options;
  ema::AddOptions(app, options);
  ema::AddLimitOptions(app, options);
  ema::AddAccessOptions(app, options);
  CLI11_PARSE(app, argc, argv);

  ema::StartLog(options.log_level);
  const absl::StatusOr<int> served = ema::Serve(options);
  if (served.ok()) {
    ema::Log(ema::LogLevel::kInfo, "stopped");
    return *served;
  }
  const absl::Status& status = served.status();
  ema::Log(ema::LogLevel::kError, "cannot_start", {{"error", status.message()}});
  return absl::IsAlreadyExists(status) ? ema::kAddressInUseExit : 1;
}
