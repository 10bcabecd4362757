#include "common/base/units.h"

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "common/base/status.h"
#include "common/base/typed.h"

namespace ema {
namespace {

using Units = std::map<absl::string_view, double>;

// SLURM's bare sizes are in MiB, so a number below this may well be such a one, or a count of GiB.
constexpr int64_t kLeastLikelyBytes = 1 << 20;

absl::string_view TakeWhile(absl::string_view& text, bool (*belongs)(unsigned char)) {
  const absl::string_view taken =
      text.substr(0, std::find_if_not(text.begin(), text.end(), belongs) - text.begin());
  text = absl::StripLeadingAsciiWhitespace(text.substr(taken.size()));
  return taken;
}

// Takes a number and its unit from the front of `text`.
std::optional<double> TakeAmount(absl::string_view& text, const Units& units) {
  const absl::string_view digits =
      TakeWhile(text, [](unsigned char c) { return absl::ascii_isdigit(c) || c == '.'; });
  const auto unit =
      units.find(TakeWhile(text, [](unsigned char c) { return absl::ascii_isalpha(c); }));
  double number = 0;
  if (unit == units.end() || !absl::SimpleAtod(digits, &number)) return std::nullopt;
  return number * unit->second;
}

}  // namespace

absl::StatusOr<int64_t> ParseBytes(absl::string_view text) {
  // A bare "G" is 2^30, as it is to Docker and SLURM, from whose limits it is likely to be copied.
  const Units units = {{"b", 1},    {"k", 0x1p10}, {"ki", 0x1p10}, {"kib", 0x1p10},
                       {"kb", 1e3}, {"m", 0x1p20}, {"mi", 0x1p20}, {"mib", 0x1p20},
                       {"mb", 1e6}, {"g", 0x1p30}, {"gi", 0x1p30}, {"gib", 0x1p30},
                       {"gb", 1e9}, {"t", 0x1p40}, {"ti", 0x1p40}, {"tib", 0x1p40},
                       {"tb", 1e12}};
  const std::string word = Keyword(text);
  absl::string_view rest = word;
  double bytes = 0;
  if (!absl::SimpleAtod(word, &bytes)) {
    bytes = TakeAmount(rest, units).value_or(0);
    if (!rest.empty()) bytes = 0;
  }
  if (bytes >= 1 && bytes <= 0x1p62) return static_cast<int64_t>(bytes);
  return InvalidError(Quoted(text), " is not a size above 0, such as 8GiB or 500MB");
}

std::string DoubtAboutSize(absl::string_view text) {
  const std::string word = Trimmed(text);
  const absl::StatusOr<int64_t> bytes = ParseBytes(word);
  if (!bytes.ok() || *bytes >= kLeastLikelyBytes || absl::ascii_isalpha(word.back())) return "";
  return absl::StrCat(word, " has no unit, and so means ", *bytes, " bytes; write ", word,
                      "GiB or ", word, "MiB if that was meant");
}

absl::StatusOr<double> ParseSeconds(absl::string_view text) {
  const std::string word = Keyword(text);
  if (double bare = 0; absl::SimpleAtod(word, &bare) && bare >= 0) return bare;
  const Units units = {{"ms", 1e-3},    {"s", 1},         {"sec", 1},       {"second", 1},
                       {"seconds", 1},  {"m", 60},        {"min", 60},      {"minute", 60},
                       {"minutes", 60}, {"h", 3600},      {"hr", 3600},     {"hour", 3600},
                       {"hours", 3600}, {"d", 86400},     {"day", 86400},   {"days", 86400},
                       {"w", 604800},   {"week", 604800}, {"weeks", 604800}};
  absl::string_view rest = word;
  double seconds = 0;
  do {
    const std::optional<double> part = TakeAmount(rest, units);
    if (!part) return InvalidError(Quoted(text), " is not a time, such as 30s, 5m or 1h30m");
    seconds += *part;
  } while (!rest.empty());
  return seconds;
}

std::string BytesText(int64_t bytes) {
  if (bytes < 1024) return absl::StrCat(bytes, " B");
  constexpr std::array kNames = {"KiB", "MiB", "GiB", "TiB"};
  double size = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; size >= 1024 && unit + 1 < kNames.size(); ++unit) size /= 1024;
  return absl::StrFormat("%.1f %s", size, kNames[unit]);
}

std::string TimeText(double seconds) {
  for (const auto& [unit, length] :
       {std::pair(" days", 86400), std::pair(" hours", 3600), std::pair(" minutes", 60)}) {
    if (seconds >= 2 * length) return absl::StrCat(static_cast<int64_t>(seconds / length), unit);
  }
  const auto whole = static_cast<int64_t>(seconds);
  return absl::StrCat(whole, whole == 1 ? " second" : " seconds");
}

}  // namespace ema
