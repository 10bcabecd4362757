#include "server/daemon/options/options.h"

#include <CLI/CLI.hpp>
#include <filesystem>
#include <iostream>
#include <limits>
#include <map>
#include <memory>
#include <utility>

#include "common/base/help_formatter.h"
#include "common/base/release.h"
#include "common/base/text.h"
#include "common/base/typed.h"
#include "common/os/cgroup.h"
#include "server/daemon/options/bindings.h"

namespace ema {
namespace {

// The update is bound by memory, which a few threads saturate. More would only crowd the trainer.
constexpr int kMostDefaultThreads = 8;
// The rest is for the daemon's own code and heap, and for whatever runs beside it.
constexpr int kDefaultMemoryPercent = 80;
constexpr int kMostCount = 1'000'000'000;
constexpr const char* kConfigVariable = "EMA_SIDECAR_CONFIG";

constexpr const char* kFooter = R"(
An option is a flag, a variable and a key of the --config file, and the first of these wins:
--max-memory 8GiB, EMA_SIDECAR_MAX_MEMORY=8GiB, max_memory = "8GiB".
A SIZE is the likes of 8GiB or 500MB, and a TIME of 30s, 5m or 1h30m.

Examples:
  emad                                           # Serve this user's private socket
  emad --device cuda:1 --checkpoint-seconds 2m   # Keep the averages on a spare GPU
  emad --listen unix:/run/ema/emad.sock --state-dir /data/ema --group trainers
  emad --metrics-listen 127.0.0.1:7412 --log-format json
  emad --config emad.toml --print-config         # Check a file, and see what would apply)";

std::vector<Setting> GeneralSettings(Options& options) {
  return {
      {"listen",
       bind::AnyAddress(options.listen),
       "unix:PATH or HOST:PORT (default: $EMA_SIDECAR_ADDRESS, or a private socket)",
       {"EMA_SIDECAR_LISTEN", "EMA_SIDECAR_ADDRESS"}},
      {"state-dir", bind::Path(options.state_dir, "DIR"),
       "For checkpoints, and a detached daemon's log (default: in ~/.local/state/ema-sidecar)"},
      {"device", bind::Device(options.device),
       "Where shadows live, unless a trainer says: cpu, cuda, cuda:N or a GPU's UUID"},
      {"threads", bind::Count(options.threads, 1, 1024), "Threads for the update"},
      {"idle-exit", bind::Seconds(options.idle_exit_seconds),
       "Checkpoint and exit after this long with no client; 0 is never"},
      {"detach", bind::Switch(options.detach),
       "Run in the background, and log to the state folder"},
  };
}

std::vector<Setting> MonitoringSettings(Options& options) {
  return {
      {"log-level", bind::Choice(options.log_level, {"debug", "info", "warning", "error"}),
       "The least level that is logged"},
      {"log-format", bind::Choice(options.log_format, {"text", "json"}),
       "Keys and values, or a JSON object, on each line"},
      {"metrics-listen", bind::TcpAddress(options.metrics_listen),
       "Serve Prometheus metrics, with the models' names, to anyone who reaches this address"},
  };
}

std::vector<Setting> CheckpointSettings(Options& options) {
  CheckpointOptions& checkpoints = options.checkpoints;
  return {
      {"checkpoint-seconds", bind::Seconds(checkpoints.seconds),
       "Checkpoint a model that has changed this often, its shards at one step; 0 is never"},
      {"checkpoint-steps", bind::Count(checkpoints.steps, 0, kMostCount),
       "Checkpoint a model at exactly each multiple of this step; 0 is never"},
      {"checkpoint-keep", bind::Count(checkpoints.retention.checkpoints, 1, kMostCount),
       "How many of a model's newest checkpoints stay"},
      {"checkpoint-keep-runs", bind::CountOrAll(checkpoints.retention.runs, kMostCount),
       "How many of a model's earlier runs keep their last checkpoint"},
      {"warn-size", bind::Bytes(checkpoints.disk.bytes),
       "Warn when the state folder holds more than this"},
      {"warn-free-percent", bind::Count(checkpoints.disk.free_percent, 0, 100),
       "Warn when less than this share of its disk is free; 0 is never"},
      {"no-checkpoints", bind::Switch(options.no_checkpoints),
       "Restore and write nothing, so that the averages end with the daemon"},
      {"read-only", bind::Switch(checkpoints.read_only),
       "Serve the state folder, even one that is in use, and change nothing"},
  };
}

std::vector<Setting> LimitSettings(Options& options) {
  const auto of = [](Limit& limit, bool can_rise, const char* help) {
    const int64_t most = can_rise ? std::numeric_limits<int64_t>::max() : limit.value;
    return Setting{std::string(limit.flag).substr(2), bind::Count(limit.value, 1, most), help};
  };
  Limits& limits = options.limits;
  return {
      {"max-memory", bind::Bytes(options.max_memory),
       "Host memory for averages and snapshots (default: 80% of the cgroup's or the machine's)"},
      of(limits.models, true, "Models"),
      of(limits.tensors, true, "A model's tensors, aliases included"),
      of(limits.tracks, false, "A model's tracks"),
      of(limits.name_bytes, false, "The length of a model's or a track's name"),
      of(limits.tensor_name_bytes, false, "The length of a tensor's name"),
      of(limits.rank, false, "A tensor's dimensions"),
      of(limits.snapshots, true, "Snapshots that readers hold"),
      of(limits.connections, true, "Readers' connections and streams"),
      of(limits.step_gap, true, "How far a push may be ahead of the one before it"),
  };
}

std::vector<Setting> AccessSettings(Options& options) {
  AccessOptions& access = options.access;
  return {
      {"group", bind::Text(options.group, "NAME"),
       "A group that may use the sockets and the state folder"},
      {.name = "token-file",
       .binding = bind::Path(access.token_file, "FILE"),
       .help = "Holds the token that clients need; or put the token in $EMA_SIDECAR_TOKEN",
       .left_to = {"EMA_SIDECAR_TOKEN"}},
      {.name = "read-token-file",
       .binding = bind::Path(access.read_token_file, "FILE"),
       .help = "The same for a token that can only read; or $EMA_SIDECAR_READ_TOKEN",
       .left_to = {"EMA_SIDECAR_READ_TOKEN"}},
      // The plain names are a client's own, and a daemon may have a client's environment.
      {"tls-cert",
       bind::Path(access.tls_cert, "FILE"),
       "The daemon's certificate chain, in PEM ($EMA_SIDECAR_DAEMON_TLS_CERT)",
       {"EMA_SIDECAR_DAEMON_TLS_CERT"}},
      {"tls-key",
       bind::Path(access.tls_key, "FILE"),
       "Its key ($EMA_SIDECAR_DAEMON_TLS_KEY)",
       {"EMA_SIDECAR_DAEMON_TLS_KEY"}},
      {"tls-client-ca", bind::Path(access.tls_client_ca, "FILE"),
       "A PEM file of authorities. Clients need a certificate from one of them"},
      {"insecure", bind::Switch(access.insecure),
       "Allow a TCP address beyond loopback, where anyone who reaches it has full access"},
  };
}

// A row in one of these tables is all that a new option needs.
std::vector<Setting> AllSettings(Options& options) {
  std::vector<Setting> all;
  for (const auto& [group, settings] : {std::pair("Daemon", GeneralSettings(options)),
                                        std::pair("Checkpoints", CheckpointSettings(options)),
                                        std::pair("Monitoring", MonitoringSettings(options)),
                                        std::pair("Limits", LimitSettings(options)),
                                        std::pair("Access", AccessSettings(options))}) {
    for (const Setting& setting : settings) all.emplace_back(setting).group = group;
  }
  return all;
}

void AddFlag(CLI::App& app, const Setting& setting, std::string& text) {
  const std::string flag = "--" + setting.name;
  if (setting.binding.kind == Binding::Kind::kSwitch) {
    app.add_flag(flag, text, setting.help)->group(setting.group);
    return;
  }
  app.add_option(flag, text, setting.help)
      ->type_name(setting.binding.placeholder)
      ->default_str(setting.binding.get())
      ->group(setting.group);
}

std::vector<std::string> AllVariables(const std::vector<Setting>& settings) {
  return KnownVariables(settings, {kConfigVariable, "EMA_SIDECAR_LIBCUDA", "EMA_SIDECAR_TLS_CA",
                                   "EMA_SIDECAR_TLS_CERT", "EMA_SIDECAR_TLS_KEY"});
}

absl::Status Apply(std::vector<Setting>& settings, const std::map<std::string, std::string>& flags,
                   const std::string& file, Options& options) {
  EMA_ASSIGN_OR_RETURN(options.unknown_variables, UnknownVariables(AllVariables(settings)));
  EMA_RETURN_IF_ERROR(ApplySettings(settings, flags, TypedPath(file)));
  if (!file.empty()) options.config_file = CanonicalPath(TypedPath(file));
  for (const Setting& setting : settings) {
    if (setting.origin.empty()) continue;
    absl::StrAppend(&options.origins, options.origins.empty() ? "" : ", ", setting.origin);
    if (!setting.doubt.empty()) options.warnings.push_back(setting.origin + ": " + setting.doubt);
  }
  return absl::OkStatus();
}

// The others say how to reach the daemon, or are a client's own too.
bool IsComparable(const Setting& setting) {
  return setting.variables.empty() && setting.left_to.empty() && setting.name != "detach";
}

}  // namespace

std::vector<std::string> ClientVariables() {
  Options any;
  std::vector<std::string> names = {kConfigVariable};
  for (const Setting& setting : AllSettings(any)) {
    if (IsComparable(setting)) names.push_back(VariablesOf(setting).front());
  }
  return names;
}

std::map<std::string, std::string> IgnoredVariables(Options in_force,
                                                    const std::map<std::string, std::string>& given,
                                                    const std::string& working_folder) {
  std::map<std::string, std::string> ignored;
  const auto in_folder = [&](const std::string& path) {
    return CanonicalPath(std::filesystem::path(working_folder) / TypedPath(path));
  };
  Options asked = in_force;
  std::vector<Setting> wanted = AllSettings(asked);
  // The daemon reads no file that a client names, but its own may have changed.
  if (const auto file = given.find(kConfigVariable); file != given.end()) {
    const std::string& own = in_force.config_file;
    const absl::Status read =
        in_folder(file->second) == own
            ? ApplyFile(wanted, own)
            : InvalidError("the daemon has read ", own.empty() ? "no file" : own);
    if (!read.ok()) {
      ignored[file->first] = absl::StrCat("$", file->first, " has no effect: ", read.message());
    }
  }
  const std::vector<Setting> actual = AllSettings(in_force);
  const std::vector<std::string> known = AllVariables(actual);
  for (const auto& [variable, text] : given) {
    const absl::Status spelt = CheckSpelling(variable, known);
    if (!spelt.ok()) ignored[variable] = std::string(spelt.message());
  }
  for (size_t i = 0; i < wanted.size(); ++i) {
    Setting& setting = wanted[i];
    if (!IsComparable(setting)) continue;
    const std::string variable = VariablesOf(setting).front();
    absl::Status valid;
    if (const auto text = given.find(variable); text != given.end()) {
      const bool is_path = setting.binding.kind == Binding::Kind::kPath;
      valid = Set(setting, is_path ? in_folder(text->second) : text->second, "$" + variable);
    }
    if (!valid.ok()) {
      ignored[variable] = std::string(valid.message());
    } else if (!setting.origin.empty() && !setting.binding.HasValueOf(actual[i].binding)) {
      const std::string own = actual[i].binding.get();
      ignored[variable] = absl::StrCat(setting.origin, " asks for ", setting.binding.get(),
                                       ", but the daemon runs with ", own.empty() ? "none" : own,
                                       ", and reads its settings only when it starts. `emactl "
                                       "stop` ends it once no trainer needs it");
    }
  }
  return ignored;
}

std::optional<int> ParseOptions(int argc, char** argv, Options& options) {
  options.max_memory = MemoryOfThisProcess() / 100 * kDefaultMemoryPercent;
  options.threads = std::min(AvailableCpus(), kMostDefaultThreads);
  std::vector<Setting> settings = AllSettings(options);

  CLI::App app("Keeps exponential moving averages of the weights that trainers push.", "emad");
  app.formatter(std::make_shared<HelpFormatter>());
  app.footer(kFooter);
  app.option_defaults()->ignore_case();
  app.set_version_flag("--version", absl::StrCat("emad ", Release()));
  std::string file = Variable(kConfigVariable);
  app.add_option("--config", file, "A TOML file of options (default: $EMA_SIDECAR_CONFIG)")
      ->type_name("FILE");
  app.add_flag("--print-config", options.only_check,
               "Print every option and where it came from, check them, and exit");
  std::map<std::string, std::string> flags;
  for (const Setting& setting : settings) AddFlag(app, setting, flags[setting.name]);
  try {
    app.parse(ReversedArguments(argc, argv));
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 1;
  }
  std::erase_if(flags, [&](const auto& flag) { return app.count("--" + flag.first) == 0; });

  if (const absl::Status status = Apply(settings, flags, file, options); !status.ok()) {
    std::cerr << "emad: " << Printable(status.message()) << '\n';
    return 1;
  }
  if (!options.only_check) return std::nullopt;
  for (const std::string& name : options.unknown_variables) {
    std::cerr << "emad: warning: unknown variable $" << Printable(name) << '\n';
  }
  for (const std::string& warning : options.warnings) {
    std::cerr << "emad: warning: " << Printable(warning) << '\n';
  }
  std::cout << SettingsText(settings) << std::flush;
  return std::nullopt;
}

}  // namespace ema
