// The limits of the control groups that this process is in, v1 or v2.

#ifndef EMA_COMMON_OS_CGROUP_H_
#define EMA_COMMON_OS_CGROUP_H_

#include <cstdint>
#include <string>

#include "absl/status/status.h"

namespace ema {

// `root` is where /proc and /sys are.

// The machine's memory, or the least limit, if that is less.
int64_t MemoryOfThisProcess(const std::string& root = "/");

// RESOURCE_EXHAUSTED, naming the limit, unless each cgroup has `bytes` more to give. Cached files
// count as free, and swap does not.
absl::Status CheckCgroupMemory(int64_t bytes, const std::string& root = "/");

// The CPUs that this process may run on, or the least quota, rounded up, if that is less. More
// threads than that would use a quota up early, and then stop the trainer that shares it too.
int AvailableCpus(const std::string& root = "/");

}  // namespace ema

#endif  // EMA_COMMON_OS_CGROUP_H_
