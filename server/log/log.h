// The daemon's log: one line an event, on stderr, as key=value pairs or a JSON object.

#ifndef EMA_SERVER_LOG_LOG_H_
#define EMA_SERVER_LOG_LOG_H_

#include <cstdint>
#include <initializer_list>
#include <string>
#include <type_traits>

#include "absl/strings/str_cat.h"

namespace ema {

enum class LogLevel : uint8_t { kDebug, kInfo, kWarning, kError };
enum class LogFormat : uint8_t { kText, kJson };

struct LogField {
  template <class Value>
  LogField(const char* name, const Value& content)
      : key(name), value(absl::StrCat(content)), is_number(std::is_arithmetic_v<Value>) {}

  const char* key;
  std::string value;
  bool is_number;
};

// Call it once, before other threads log. Events below `level` are dropped.
void StartLog(LogLevel level, LogFormat format);

// Values are quoted and escaped as needed, so that no name can forge a line.
void Log(LogLevel level, const char* event, std::initializer_list<LogField> fields = {});

}  // namespace ema

#endif  // EMA_SERVER_LOG_LOG_H_
