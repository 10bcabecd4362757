#include "server/daemon/options/config_file.h"

#include <toml++/toml.h>

#include <array>
#include <charconv>
#include <fstream>
#include <map>
#include <optional>
#include <sstream>

#include "absl/strings/match.h"
#include "common/base/status.h"

namespace ema {
namespace {

// So that a checkpoint, named by mistake, is not read whole.
constexpr size_t kMaxFileBytes = size_t{1} << 20;

absl::StatusOr<std::string> ReadText(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  std::string text(kMaxFileBytes + 1, '\0');
  if (file) file.read(text.data(), std::ssize(text));
  if (!file && !file.eof()) return ErrnoError("cannot read the configuration file " + path);
  text.resize(file.gcount());
  if (text.size() > kMaxFileBytes || absl::StrContains(text, '\0')) {
    return InvalidError(path, " is not a TOML file in UTF-8, of at most 1 MiB");
  }
  return text;
}

std::optional<std::string> TextOf(const toml::node& value) {
  if (const auto* string = value.as_string()) return string->get();
  if (const auto* integer = value.as_integer()) return absl::StrCat(integer->get());
  if (const auto* boolean = value.as_boolean()) return boolean->get() ? "true" : "false";
  const auto* real = value.as_floating_point();
  if (real == nullptr) return std::nullopt;
  std::array<char, 400> digits{};  // With no exponent, so that 1e6 is a whole number.
  return std::string(digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(),
                                                  real->get(), std::chars_format::fixed)
                                        .ptr);
}

// The parser's own words seldom tell that a value such as 8GiB only lacks its quotes.
std::string Advice(const std::string& text, size_t line_number) {
  std::istringstream lines(text);
  std::string line;
  for (size_t i = 0; i < line_number; ++i) std::getline(lines, line);
  const size_t equals = line.find('=');
  if (equals == std::string::npos) return "; a line is key = value";
  const size_t start = line.find_first_not_of(" \t");
  const std::string key = line.substr(start, line.find_first_of(" \t=", start) - start);
  const bool quoted = line.find_first_of("\"'") != std::string::npos;
  return absl::StrCat("; see the key ", Quoted(key),
                      quoted ? "" : ", and put text, sizes and times in quotes");
}

}  // namespace

absl::StatusOr<std::vector<ConfigEntry>> ReadConfigFile(const std::string& path) {
  EMA_ASSIGN_OR_RETURN(const std::string text, ReadText(path));
  toml::table table;
  try {
    table = toml::parse(text);
  } catch (const toml::parse_error& error) {
    const size_t line = error.source().begin.line;
    return InvalidError(path, ":", line, ": ", error.what(), Advice(text, line));
  }
  std::map<size_t, std::string> keys_by_line;
  for (const auto& [name, value] : table) keys_by_line[name.source().begin.line] = name.str();
  std::vector<ConfigEntry> entries;
  for (const auto& [line, key] : keys_by_line) {
    const toml::node& value = *table.get(key);
    const std::string place = absl::StrCat(path, ":", line);
    if (value.is_table()) {
      return InvalidError(place, ": unknown section ", Quoted(key), "; the file has no sections");
    }
    const std::optional<std::string> one = TextOf(value);
    if (!one) return InvalidError(place, ": ", key, " takes one string, number or boolean");
    entries.push_back({key, *one, value.is_boolean(), place});
  }
  return entries;
}

std::string TomlString(const std::string& text) {
  std::ostringstream quoted;
  quoted << toml::toml_formatter(toml::value<std::string>(text),
                                 toml::format_flags::allow_unicode_strings);
  return quoted.str();
}

}  // namespace ema
