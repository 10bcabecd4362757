#include "server/daemon/options/settings.h"

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <numeric>
#include <optional>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/base/typed.h"
#include "common/cuda/gpu.h"
#include "common/protocol/address.h"
#include "server/daemon/options/config_file.h"

namespace ema {
namespace {

using Kind = Binding::Kind;

constexpr const char* kPrefix = "EMA_SIDECAR_";
// Two letters that have changed places are this far apart.
constexpr size_t kMostTypingErrors = 2;

std::string KeyOf(const std::string& name) {
  return absl::StrReplaceAll(Keyword(name), {{"-", "_"}});
}

size_t EditDistance(const std::string& a, const std::string& b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t i = 1; i < row.size(); ++i) {
      const bool same = absl::ascii_tolower(letter) == absl::ascii_tolower(b[i - 1]);
      diagonal =
          std::exchange(row[i], std::min({row[i] + 1, row[i - 1] + 1, diagonal + (same ? 0 : 1)}));
    }
  }
  return row.back();
}

std::optional<std::string> Meant(const std::string& typed, const std::vector<std::string>& known) {
  const auto distance = [&](const std::string& one) { return EditDistance(typed, one); };
  const std::string& nearest = *std::ranges::min_element(known, {}, distance);
  return distance(nearest) <= kMostTypingErrors ? std::optional(nearest) : std::nullopt;
}

// So that a file means the same wherever the daemon is started.
std::string Anchored(Kind kind, const std::string& text, const std::string& file) {
  const bool is_socket = kind == Kind::kAddress && SocketPathIn(text);
  const std::string path = TypedPath(is_socket ? *SocketPathIn(text) : text);
  if (path.empty() || (kind != Kind::kPath && !is_socket)) return text;
  std::error_code ignored;
  const std::filesystem::path base = std::filesystem::absolute(file, ignored).parent_path();
  return (is_socket ? "unix:" : "") + (base / path).string();
}

absl::Status UnknownKey(const std::vector<Setting>& settings, const std::string& key) {
  std::vector<std::string> keys;
  keys.reserve(settings.size());
  for (const Setting& setting : settings) keys.push_back(KeyOf(setting.name));
  const std::optional<std::string> meant = Meant(key, keys);
  return InvalidError("unknown key ", Quoted(key), "; ",
                      meant ? "did you mean " + *meant + "?" : "emad --print-config lists them");
}

absl::Status ApplyVariables(Setting& setting) {
  for (const std::string& name : setting.left_to) {
    if (!Variable(name).empty()) return Set(setting, "", "$" + name);
  }
  for (const std::string& name : VariablesOf(setting)) {
    // One that is empty counts as not set, as a compose file's ${NAME:-} leaves it.
    const std::string text = Variable(name);
    if (!text.empty()) return Set(setting, text, "$" + name);
  }
  return absl::OkStatus();
}

}  // namespace

std::string CanonicalPath(const std::string& path) {
  std::error_code ignored;
  // With a slash at its end, a folder that is not there would keep that.
  return std::filesystem::weakly_canonical(std::filesystem::absolute(path, ignored) / "x", ignored)
      .parent_path();
}

bool Binding::HasValueOf(const Binding& other) const {
  const auto meaning = [this](const std::string& text) {
    if (kind == Kind::kPath && !text.empty()) return CanonicalPath(text);
    if (kind != Kind::kDevice || text == "cpu") return text;
    const absl::StatusOr<cuda::GpuId> gpu = cuda::FindGpu(text);
    return gpu.ok() ? gpu->uuid : text;
  };
  return get() == other.get() || meaning(get()) == meaning(other.get());
}

std::vector<std::string> VariablesOf(const Setting& setting) {
  if (!setting.variables.empty()) return setting.variables;
  return {kPrefix + absl::AsciiStrToUpper(KeyOf(setting.name))};
}

absl::Status Set(Setting& setting, const std::string& text, std::string origin) {
  setting.origin = std::move(origin);
  const Binding& binding = setting.binding;
  if (binding.doubt) setting.doubt = binding.doubt(text);
  return WithContext(binding.set(binding.kind == Kind::kPath ? TypedPath(text) : Trimmed(text)),
                     setting.origin);
}

absl::Status ApplyFile(std::vector<Setting>& settings, const std::string& file) {
  EMA_ASSIGN_OR_RETURN(const std::vector<ConfigEntry> entries, ReadConfigFile(file));
  for (const auto& [key, text, is_boolean, place] : entries) {
    const auto setting =
        std::ranges::find(settings, KeyOf(key), [](const Setting& one) { return KeyOf(one.name); });
    if (setting == settings.end()) return WithContext(UnknownKey(settings, key), place);
    const std::string origin = absl::StrCat(place, ": ", key);
    if (!setting->origin.empty()) return InvalidError(origin, " repeats ", setting->origin);
    const Binding& binding = setting->binding;
    if (is_boolean && binding.kind != Kind::kSwitch) {
      return InvalidError(origin, " takes ", binding.placeholder, ", and not ", text);
    }
    EMA_RETURN_IF_ERROR(Set(*setting, Anchored(binding.kind, text, file), origin));
  }
  return absl::OkStatus();
}

absl::Status ApplySettings(std::vector<Setting>& settings,
                           const std::map<std::string, std::string>& flags,
                           const std::string& file) {
  if (!file.empty()) EMA_RETURN_IF_ERROR(ApplyFile(settings, file));
  for (Setting& setting : settings) {
    const auto flag = flags.find(setting.name);
    EMA_RETURN_IF_ERROR(flag == flags.end() ? ApplyVariables(setting)
                                            : Set(setting, flag->second, "--" + setting.name));
  }
  return absl::OkStatus();
}

std::vector<std::string> KnownVariables(const std::vector<Setting>& settings,
                                        std::vector<std::string> others) {
  std::vector<std::string> known = std::move(others);
  for (const Setting& setting : settings) {
    for (const auto& names : {VariablesOf(setting), setting.left_to}) {
      known.insert(known.end(), names.begin(), names.end());
    }
  }
  return known;
}

absl::Status CheckSpelling(const std::string& name, const std::vector<std::string>& known) {
  const std::optional<std::string> meant = Meant(name, known);
  // One with another spelling of the prefix may be a script's own.
  if (!meant || *meant == name || !name.starts_with(kPrefix)) return absl::OkStatus();
  return InvalidError("unknown variable $", name, "; did you mean $", *meant, "?");
}

absl::StatusOr<std::vector<std::string>> UnknownVariables(const std::vector<std::string>& known) {
  std::vector<std::string> unknown;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const absl::string_view text = *entry;
    const std::string name(text.substr(0, text.find('=')));
    if (!absl::StartsWithIgnoreCase(Trimmed(name), kPrefix)) continue;
    if (std::ranges::count(known, name) > 0 || Variable(name).empty()) continue;
    // Kubernetes sets such variables for a Service whose name begins with ema-sidecar.
    if (absl::StrContains(name, "_PORT") || absl::StrContains(name, "_SERVICE_")) continue;
    EMA_RETURN_IF_ERROR(CheckSpelling(name, known));
    unknown.push_back(name);
  }
  return unknown;
}

std::string SettingsText(const std::vector<Setting>& settings) {
  std::string text;
  for (const Setting& setting : settings) {
    const Binding& binding = setting.binding;
    const bool bare = binding.kind == Kind::kNumber || binding.kind == Kind::kSwitch;
    absl::StrAppend(&text, KeyOf(setting.name), " = ",
                    bare ? binding.get() : TomlString(binding.get()),
                    setting.origin.empty() ? "" : "  # " + Printable(setting.origin), "\n");
  }
  return text;
}

}  // namespace ema
