#include "server/log/log.h"

#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <cstdlib>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "common/base/text.h"

namespace ema {
namespace {

LogFormat log_format = LogFormat::kText;

spdlog::level::level_enum ToSpdlog(LogLevel level) {
  return static_cast<spdlog::level::level_enum>(spdlog::level::debug + static_cast<int>(level));
}

bool IsBare(const std::string& value) {
  return !value.empty() && std::all_of(value.begin(), value.end(), [](char c) {
    return absl::ascii_isgraph(c) && c != '"' && c != '=' && c != '\\';
  });
}

std::string AsText(const LogField& field) {
  const std::string& value = field.value;
  return absl::StrCat(
      " ", field.key, "=",
      IsBare(value) ? value : absl::StrCat("\"", Printable(absl::Utf8SafeCEscape(value)), "\""));
}

std::string AsJson(const LogField& field) {
  using Json = nlohmann::json;
  std::string value = field.value;
  if (!field.is_number) {
    value = Json(value).dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
  } else if (!absl::ascii_isdigit(value.back())) {
    value = "null";  // JSON has no inf or nan.
  }
  return absl::StrCat(",\"", field.key, "\":", value);
}

}  // namespace

void StartLog(LogLevel level, LogFormat format) {
  log_format = format;
  const bool json = format == LogFormat::kJson;
  // gRPC would put lines of its own among the objects.
  if (json) setenv("GRPC_VERBOSITY", "NONE", /*overwrite=*/0);
  spdlog::set_default_logger(spdlog::stderr_logger_mt("emad"));
  spdlog::set_pattern(json ? R"({"time":"%Y-%m-%dT%H:%M:%S.%eZ","level":"%l"%v})"
                           : "time=%Y-%m-%dT%H:%M:%S.%eZ level=%l%v",
                      spdlog::pattern_time_type::utc);
  spdlog::set_level(ToSpdlog(level));
}

void Log(LogLevel level, const char* event, std::initializer_list<LogField> fields) {
  if (!spdlog::should_log(ToSpdlog(level))) return;
  const auto format = log_format == LogFormat::kJson ? AsJson : AsText;
  std::string line = format({"event", event});
  for (const LogField& field : fields) line += format(field);
  spdlog::default_logger_raw()->log(ToSpdlog(level), spdlog::string_view_t(line));
}

}  // namespace ema
