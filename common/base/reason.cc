#include "common/base/reason.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace ema {
namespace {

constexpr const char* kPayload = "ema.v1/reasons";

}  // namespace

absl::Status Because(Reason reason, absl::Status error) {
  if (Has(error, reason)) return error;
  const std::string others = ReasonsText(error);
  return WithReasons(std::move(error),
                     absl::StrCat(others, others.empty() ? "" : ",", reason.name));
}

bool Has(const absl::Status& status, Reason reason) {
  const std::vector<std::string> names = absl::StrSplit(ReasonsText(status), ',');
  return std::ranges::count(names, reason.name) > 0;
}

absl::Status Reworded(const absl::Status& cause, absl::StatusCode code, absl::string_view text) {
  return WithReasons({code, text}, ReasonsText(cause));
}

std::string ReasonsText(const absl::Status& status) {
  return std::string(status.GetPayload(kPayload).value_or(absl::Cord()));
}

absl::Status WithReasons(absl::Status error, absl::string_view names) {
  if (!names.empty()) error.SetPayload(kPayload, absl::Cord(names));
  return error;
}

}  // namespace ema
