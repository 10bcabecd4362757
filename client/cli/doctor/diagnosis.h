// Finds out what works from this process, by trying it.

#ifndef EMA_CLIENT_CLI_DOCTOR_DIAGNOSIS_H_
#define EMA_CLIENT_CLI_DOCTOR_DIAGNOSIS_H_

#include <cstdint>
#include <string>
#include <vector>

#include "ema/client.h"

namespace ema {

struct Finding {
  enum class Result : uint8_t {
    kOk,
    kUntried,
    kNo,      // It does not work here, and training can do without it.
    kFailed,  // Training cannot, or the user has asked for it.
  };

  std::string check;
  Result result;
  std::string detail;
  std::string fix;
};

// For the daemon at `client.address`. Each of `devices`, named as a tracker's shadow_device, is
// tried besides the daemon's own. That leaves the daemon with a context on such a GPU.
std::vector<Finding> Diagnose(const ClientOptions& client, const std::vector<std::string>& devices);

}  // namespace ema

#endif  // EMA_CLIENT_CLI_DOCTOR_DIAGNOSIS_H_
