#include "server/options.h"

#include <CLI/CLI.hpp>
#include <limits>
#include <map>

#include "absl/strings/numbers.h"
#include "common/cgroup.h"
#include "common/status.h"

namespace ema {
namespace {

// The update is bound by memory, which a few threads saturate. More would only crowd the trainer.
constexpr int kMostDefaultThreads = 8;
// The rest is for the daemon's own code and heap, and for whatever runs beside it.
constexpr int kDefaultMemoryPercent = 80;

void AddCheckpointOptions(CLI::App& app, Options& options) {
  constexpr int kMost = 1'000'000'000;
  CheckpointOptions& checkpoints = options.checkpoints;
  app.add_option("--checkpoint-seconds", checkpoints.seconds,
                 "Checkpoint a model that has changed this often; 0 is never")
      ->check(CLI::Range(0.0, double{kMost}))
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
  app.add_flag("--read-only", options.checkpoints.read_only,
               "Serve the state folder and change nothing");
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

}  // namespace

std::optional<int> ParseOptions(int argc, char** argv, Options& options) {
  options.max_memory = MemoryOfThisProcess() / 100 * kDefaultMemoryPercent;
  options.threads = std::min(AvailableCpus(), kMostDefaultThreads);
  CLI::App app("Keeps exponential moving averages of the weights that trainers push.", "emad");
  AddOptions(app, options);
  AddLimitOptions(app, options);
  AddAccessOptions(app, options);
  CLI11_PARSE(app, argc, argv);
  return std::nullopt;
}

}  // namespace ema
