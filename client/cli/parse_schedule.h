#ifndef EMA_CLIENT_CLI_PARSE_SCHEDULE_H_
#define EMA_CLIENT_CLI_PARSE_SCHEDULE_H_

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "common/schedule/schedule.h"

namespace ema {

// Reads a schedule as a Python user would type it, and so whatever ScheduleText writes. A number
// may be a sum of products and quotients, such as 2/3 or 1 - 1e-4. The result is valid.
absl::StatusOr<Schedule> ParseSchedule(absl::string_view text);

}  // namespace ema

#endif  // EMA_CLIENT_CLI_PARSE_SCHEDULE_H_
