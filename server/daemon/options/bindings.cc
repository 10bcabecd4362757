#include "server/daemon/options/bindings.h"

#include "absl/strings/str_format.h"
#include "common/base/units.h"
#include "common/protocol/address.h"

namespace ema::bind {
namespace {

using Kind = Binding::Kind;

// Some thirty years, which every clock can still add.
constexpr double kMostSeconds = 1e9;

template <class Check>
Binding CheckedText(Kind kind, std::string& value, const char* placeholder, Check check) {
  const auto set = [&value, check](const std::string& text) {
    value = text;
    return text.empty() ? absl::OkStatus() : check(text);
  };
  return {kind, placeholder, set, [&value] { return value; }};
}

absl::Status Anything(const std::string& /*text*/) { return absl::OkStatus(); }

}  // namespace

Binding Text(std::string& value, const char* placeholder) {
  return CheckedText(Kind::kText, value, placeholder, Anything);
}

Binding Device(std::string& value) {
  const auto set = [&value](const std::string& text) {
    value = TypedDevice(text);
    return absl::OkStatus();
  };
  return {Kind::kDevice, "NAME", set, [&value] { return value; }};
}

Binding Path(std::string& value, const char* placeholder) {
  return CheckedText(Kind::kPath, value, placeholder, Anything);
}

Binding AnyAddress(std::string& value) {
  return CheckedText(Kind::kAddress, value, "ADDRESS",
                     [](const std::string& text) { return ResolveAddress(text).status(); });
}

Binding TcpAddress(std::string& value) {
  return CheckedText(Kind::kText, value, "HOST:PORT", [](const std::string& text) {
    const absl::StatusOr<Address> address = ResolveAddress(text);
    if (address.ok() && !address->is_local()) return absl::OkStatus();
    return InvalidError(Quoted(text), " is not HOST:PORT, such as 127.0.0.1:7412");
  });
}

Binding Switch(bool& value) {
  const auto set = [&value](const std::string& text) {
    const std::string word = Keyword(text);
    value = word == "on";
    if (value || word == "off" || absl::SimpleAtob(word, &value)) return absl::OkStatus();
    return InvalidError(Quoted(text), " is neither true nor false");
  };
  return {Kind::kSwitch, "", set, [&value] { return value ? "true" : "false"; }};
}

Binding Bytes(int64_t& value) {
  const auto set = [&value](const std::string& text) -> absl::Status {
    EMA_ASSIGN_OR_RETURN(value, ParseBytes(text));
    return absl::OkStatus();
  };
  return {Kind::kNumber, "SIZE", set, [&value] { return absl::StrCat(value); }, DoubtAboutSize};
}

Binding Seconds(double& value) {
  const auto set = [&value](const std::string& text) -> absl::Status {
    EMA_ASSIGN_OR_RETURN(value, ParseSeconds(text));
    if (value <= kMostSeconds) return absl::OkStatus();
    return InvalidError(Quoted(text), " is too long; 0 means never");
  };
  return {Kind::kNumber, "TIME", set, [&value] { return absl::StrFormat("%.15g", value); }};
}

Binding CountOrAll(int& value, int most) {
  const auto set = [&value, count = Count(value, 1, most).set](const std::string& text) {
    if (Keyword(text) != "all") return count(text);
    value = 0;
    return absl::OkStatus();
  };
  return {Kind::kText, "N|all", set, [&value] { return value == 0 ? "all" : absl::StrCat(value); }};
}

}  // namespace ema::bind
