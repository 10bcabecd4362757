// Reads a table of settings from flags, from the environment and from a TOML file.

#ifndef EMA_SERVER_DAEMON_OPTIONS_SETTINGS_H_
#define EMA_SERVER_DAEMON_OPTIONS_SETTINGS_H_

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace ema {

// How a setting's text becomes a value, and back.
struct Binding {
  enum class Kind : uint8_t { kText, kNumber, kSwitch, kPath, kAddress, kDevice };

  // Whether both mean the same, however they are spelt.
  bool HasValueOf(const Binding& other) const;

  Kind kind;
  std::string placeholder;  // For --help, as in "SIZE".
  // An error says only what is wrong with the text.
  std::function<absl::Status(const std::string&)> set;
  std::function<std::string()> get;
  // If set, gives a warning about a text that is valid and likely not meant, or else nothing.
  std::function<std::string(const std::string&)> doubt;
};

// "max-memory" is the flag --max-memory, $EMA_SIDECAR_MAX_MEMORY and the key max_memory.
struct Setting {
  std::string name;
  Binding binding;
  std::string help;
  // If not empty, these take the place of the variable that its name gives. The first wins.
  std::vector<std::string> variables;
  // Variables that are read later, if the value is left empty. They too go before the file.
  std::vector<std::string> left_to;

  std::string group;   // Its heading in --help.
  std::string origin;  // The flag, variable or line that gave its value. Empty for a default.
  std::string doubt;   // What its binding says of that value.
};

// Absolute, and with its links resolved as far as it exists.
std::string CanonicalPath(const std::string& path);

// The first wins.
std::vector<std::string> VariablesOf(const Setting& setting);

// An error begins with `origin`.
absl::Status Set(Setting& setting, const std::string& text, std::string origin);
absl::Status ApplyFile(std::vector<Setting>& settings, const std::string& file);

// Sets each from the first that it is in: `flags`, which go by name, the environment, and `file`,
// unless that is empty. An error names the flag, the variable, or the line and the key.
absl::Status ApplySettings(std::vector<Setting>& settings,
                           const std::map<std::string, std::string>& flags,
                           const std::string& file);

// Those of the settings, and `others`.
std::vector<std::string> KnownVariables(const std::vector<Setting>& settings,
                                        std::vector<std::string> others);
// An error if `name` is not among `known`, but a slip of the fingers away from one.
absl::Status CheckSpelling(const std::string& name, const std::vector<std::string>& known);

// The environment's EMA_SIDECAR_ variables that are not among `known`, unless one is misspelt.
absl::StatusOr<std::vector<std::string>> UnknownVariables(const std::vector<std::string>& known);

// A file that gives the same values, with their origins as comments.
std::string SettingsText(const std::vector<Setting>& settings);

}  // namespace ema

#endif  // EMA_SERVER_DAEMON_OPTIONS_SETTINGS_H_
