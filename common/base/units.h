// Sizes and times as people type them.

#ifndef EMA_COMMON_BASE_UNITS_H_
#define EMA_COMMON_BASE_UNITS_H_

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace ema {

// Takes the likes of "8GiB", "8G", "1.5 GB" and "4096", in any case. The result is at least 1.
absl::StatusOr<int64_t> ParseBytes(absl::string_view text);

// A warning if `text` is a size with no unit, and so small that one was likely meant. Else empty.
std::string DoubtAboutSize(absl::string_view text);

// Takes the likes of "30s", "5m", "1h30m" and "0.5", in any case. The result is not negative, and
// may be "inf".
absl::StatusOr<double> ParseSeconds(absl::string_view text);

// As in "1.5 MiB".
std::string BytesText(int64_t bytes);

// In the largest unit that it fills twice, as in "90 seconds" or "3 days".
std::string TimeText(double seconds);

}  // namespace ema

#endif  // EMA_COMMON_BASE_UNITS_H_
