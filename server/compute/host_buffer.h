#ifndef EMA_SERVER_COMPUTE_HOST_BUFFER_H_
#define EMA_SERVER_COMPUTE_HOST_BUFFER_H_

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "server/compute/device.h"
#include "server/compute/memory_budget.h"

namespace ema {

// Host memory in a sealed memfd that only this process can write. It is charged to `budget`, which
// outlives the buffer, until no reader has it either. `uncounted` bytes follow it.
absl::StatusOr<std::unique_ptr<Buffer>> AllocateHostBuffer(int64_t bytes, MemoryBudget& budget,
                                                           int64_t uncounted = 0);

}  // namespace ema

#endif  // EMA_SERVER_COMPUTE_HOST_BUFFER_H_
