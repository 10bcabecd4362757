// The curves of schedule.h as a table, so that what reads or writes one need not know each.

#ifndef EMA_COMMON_SCHEDULE_CURVES_H_
#define EMA_COMMON_SCHEDULE_CURVES_H_

#include <optional>
#include <utility>
#include <variant>
#include <vector>

#include "absl/strings/string_view.h"
#include "common/schedule/schedule.h"

namespace ema {

// One of each, with its defaults.
inline std::vector<Curve> AllCurves() {
  return []<size_t... kIndex>(std::index_sequence<kIndex...>) {
    return std::vector<Curve>{Curve(std::in_place_index<kIndex>)...};
  }(std::make_index_sequence<std::variant_size_v<Curve>>());
}

inline const char* NameOf(const Curve& curve) {
  return std::visit([](const auto& one) { return one.kName; }, curve);
}

inline std::optional<Curve> CurveNamed(absl::string_view name) {
  for (const Curve& curve : AllCurves()) {
    if (name == NameOf(curve)) return curve;
  }
  return std::nullopt;
}

// Calls `visit(Parameter, value)` for each, in order. A value is a reference to a double, an
// optional double, an int64_t or a bool.
void EachParameter(Curve& curve, auto visit) {
  std::visit([&](auto& one) { one.Parameters(visit); }, curve);
}

}  // namespace ema

#endif  // EMA_COMMON_SCHEDULE_CURVES_H_
