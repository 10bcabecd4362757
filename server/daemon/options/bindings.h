// The kinds of value that a setting can take. Each `value` outlives its binding.

#ifndef EMA_SERVER_DAEMON_OPTIONS_BINDINGS_H_
#define EMA_SERVER_DAEMON_OPTIONS_BINDINGS_H_

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "common/base/status.h"
#include "common/base/typed.h"
#include "server/daemon/options/settings.h"

namespace ema::bind {

Binding Text(std::string& value, const char* placeholder);
Binding Device(std::string& value);
Binding Path(std::string& value, const char* placeholder);
// Either may be empty. The second is never a Unix socket.
Binding AnyAddress(std::string& value);
Binding TcpAddress(std::string& value);
Binding Switch(bool& value);
Binding Bytes(int64_t& value);
Binding Seconds(double& value);

template <class Integer>
Binding Count(Integer& value, int64_t least, int64_t most) {
  const auto set = [&value, least, most](const std::string& text) {
    int64_t number = 0;
    if (!absl::SimpleAtoi(text, &number) || number < least || number > most) {
      return InvalidError(Quoted(text), " is not a number from ", least, " to ", most);
    }
    value = static_cast<Integer>(number);
    return absl::OkStatus();
  };
  return {Binding::Kind::kNumber, "N", set, [&value] { return absl::StrCat(value); }};
}

// From 1, or "all", which is stored as 0.
Binding CountOrAll(int& value, int most);

// `names` are in the order of the enum's values.
template <class Enum>
Binding Choice(Enum& value, const std::vector<std::string>& names) {
  const auto set = [&value, names](const std::string& text) {
    const auto found = std::ranges::find(names, Keyword(text));
    if (found == names.end()) {
      return InvalidError(Quoted(text), " is not one of ", absl::StrJoin(names, ", "));
    }
    value = static_cast<Enum>(found - names.begin());
    return absl::OkStatus();
  };
  return {Binding::Kind::kText, absl::StrJoin(names, "|"), set,
          [&value, names] { return names[static_cast<size_t>(value)]; }};
}

}  // namespace ema::bind

#endif  // EMA_SERVER_DAEMON_OPTIONS_BINDINGS_H_
