// Copies and hashes runs of host memory, on several threads.

#ifndef EMA_CLIENT_CPP_CAPTURE_HOST_COPY_H_
#define EMA_CLIENT_CPP_CAPTURE_HOST_COPY_H_

#include <cstddef>
#include <cstdint>
#include <vector>

#include "common/os/thread_pool.h"

namespace ema {

struct HostCopy {
  const std::byte* from;
  int64_t bytes;
  std::byte* to = nullptr;  // With none, the bytes are only hashed.
};

// With `hashes`, it returns one for each, which depends on its bytes alone. They are read once.
std::vector<uint64_t> CopyOnHost(const std::vector<HostCopy>& copies, bool hashes,
                                 ThreadPool& pool);

}  // namespace ema

#endif  // EMA_CLIENT_CPP_CAPTURE_HOST_COPY_H_
