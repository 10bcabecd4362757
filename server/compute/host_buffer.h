#ifndef EMA_SERVER_COMPUTE_HOST_BUFFER_H_
#define EMA_SERVER_COMPUTE_HOST_BUFFER_H_

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "server/compute/device.h"

namespace ema {

// Host memory in a sealed memfd that only this process can write.
absl::StatusOr<std::unique_ptr<Buffer>> AllocateHostBuffer(int64_t bytes);

}  // namespace ema

#endif  // EMA_SERVER_COMPUTE_HOST_BUFFER_H_
