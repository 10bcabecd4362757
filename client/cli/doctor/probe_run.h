#ifndef EMA_CLIENT_CLI_DOCTOR_PROBE_RUN_H_
#define EMA_CLIENT_CLI_DOCTOR_PROBE_RUN_H_

#include <string>

#include "absl/status/statusor.h"
#include "ema/tracker.h"

namespace ema {

// Trains a small model for one step, checks the average that comes back, and returns the stats. The
// model is transient, so it is never on the disk, and it goes even if this process is killed.
// `shadow_device` is as in TrackerOptions.
absl::StatusOr<ModelStats> ProbeRun(const ClientOptions& client, Transport transport,
                                    const std::string& shadow_device);

}  // namespace ema

#endif  // EMA_CLIENT_CLI_DOCTOR_PROBE_RUN_H_
