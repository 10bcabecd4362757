// emactl doctor: says what works from here, why the rest does not, and the fix.

#ifndef EMA_CLIENT_CLI_DOCTOR_DOCTOR_H_
#define EMA_CLIENT_CLI_DOCTOR_DOCTOR_H_

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "ema/client.h"

namespace ema {

// Prints the findings for each address, and is an error if any has failed. See Diagnose.
absl::Status Doctor(ClientOptions client, const std::vector<std::string>& devices, bool json);

}  // namespace ema

#endif  // EMA_CLIENT_CLI_DOCTOR_DOCTOR_H_
