// The syntax of emad's configuration file: TOML, with no tables or arrays.

#ifndef EMA_SERVER_DAEMON_OPTIONS_CONFIG_FILE_H_
#define EMA_SERVER_DAEMON_OPTIONS_CONFIG_FILE_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace ema {

struct ConfigEntry {
  std::string key;
  std::string text;  // The value, as it would follow a flag.
  bool is_boolean = false;
  std::string place;  // As in "emad.toml:3".
};

// In the order of their lines. An error names the file, and the line if it has one.
absl::StatusOr<std::vector<ConfigEntry>> ReadConfigFile(const std::string& path);

// `text` in quotes.
std::string TomlString(const std::string& text);

}  // namespace ema

#endif  // EMA_SERVER_DAEMON_OPTIONS_CONFIG_FILE_H_
