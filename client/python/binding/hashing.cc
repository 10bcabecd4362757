// Tells that a tensor's memory has changed.

#include <algorithm>
#include <vector>

#include "client/python/binding/tuples.h"
#include "common/base/hash.h"
#include "common/os/thread_pool.h"

namespace ema::python {
namespace {

constexpr int64_t kChunkBytes = int64_t{256} << 10;
// A thread takes longer to start than less than this takes to read.
constexpr int64_t kBytesForAThread = int64_t{1} << 20;

// It does not depend on the threads.
uint64_t HashMemory(uintptr_t address, int64_t bytes, int threads) {
  const std::byte* data = ToPointer(address);
  std::vector<uint64_t> hashes((bytes + kChunkBytes - 1) / kChunkBytes);
  ThreadPool pool(static_cast<int>(std::clamp<int64_t>(bytes / kBytesForAThread, 1, threads)));
  pool.ParallelFor(hashes.size(), [&](size_t chunk) {
    const int64_t first = static_cast<int64_t>(chunk) * kChunkBytes;
    hashes[chunk] = XXH3_64bits(data + first, std::min(kChunkBytes, bytes - first));
  });
  return XXH3_64bits(hashes.data(), hashes.size() * sizeof(uint64_t));
}

}  // namespace

void BindHashing(nb::module_& module) {
  module.def("hash_memory", HashMemory, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace ema::python
