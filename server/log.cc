#include "server/log.h"

#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "common/text.h"

namespace ema {
namespace {

spdlog::level::level_enum ToSpdlog(LogLevel level) {
  return static_cast<spdlog::level::level_enum>(spdlog::level::debug + static_cast<int>(level));
}

bool IsBare(const std::string& value) {
  return !value.empty() && std::all_of(value.begin(), value.end(), [](char c) {
    return absl::ascii_isgraph(c) && c != '"' && c != '=' && c != '\\';
  });
}

}  // namespace

void StartLog(LogLevel level) {
  spdlog::set_default_logger(spdlog::stderr_logger_mt("emad"));
  spdlog::set_pattern("time=%Y-%m-%dT%H:%M:%S.%eZ level=%l %v", spdlog::pattern_time_type::utc);
  spdlog::set_level(ToSpdlog(level));
}

void Log(LogLevel level, const char* event, std::initializer_list<LogField> fields) {
  if (!spdlog::should_log(ToSpdlog(level))) return;
  std::string line = absl::StrCat("event=", event);
  for (const auto& [key, value] : fields) {
    absl::StrAppend(
        &line, " ", key, "=",
        IsBare(value) ? value : absl::StrCat("\"", Printable(absl::Utf8SafeCEscape(value)), "\""));
  }
  spdlog::default_logger_raw()->log(ToSpdlog(level), spdlog::string_view_t(line));
}

}  // namespace ema
