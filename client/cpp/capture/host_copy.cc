#include "client/cpp/capture/host_copy.h"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "common/base/hash.h"
#include "common/os/uncached_copy.h"
#include "common/protocol/chunks.h"

namespace ema {
namespace {

// A thread's share of work.
constexpr int64_t kChunkBytes = int64_t{1} << 20;
// It is hashed while it is in the cache.
constexpr int64_t kTileBytes = int64_t{16} << 10;
// Less than this is still in the cache when it is used.
constexpr int64_t kBypassCacheBytes = int64_t{8} << 20;

uint64_t Run(const HostCopy& copy, const Slice& slice, bool hashes, bool bypasses_cache) {
  uint64_t sum = 0;
  const int64_t end = slice.first + slice.count;
  const int64_t tile = hashes ? kTileBytes : kChunkBytes;
  for (int64_t first = slice.first; first < end; first += tile) {
    const int64_t bytes = std::min(tile, end - first);
    if (copy.to != nullptr && bypasses_cache) {
      CopyUncached(copy.from + first, bytes, copy.to + first);
    } else if (copy.to != nullptr) {
      std::memcpy(copy.to + first, copy.from + first, bytes);
    }
    if (!hashes) continue;
    const uint64_t own = XXH3_64bits(copy.from + first, bytes);
    sum += XXH3_64bits_withSeed(&own, sizeof(own), first);
  }
  return sum;
}

}  // namespace

std::vector<uint64_t> CopyOnHost(const std::vector<HostCopy>& copies, bool hashes,
                                 ThreadPool& pool) {
  Chunks chunks(kChunkBytes);
  int64_t bytes = 0;
  for (size_t i = 0; i < copies.size(); ++i) {
    chunks.Add(i, copies[i].bytes);
    bytes += copies[i].bytes;
  }
  const bool bypasses_cache = bytes >= kBypassCacheBytes && UncachedCopyIsFaster();
  std::vector<std::atomic<uint64_t>> sums(copies.size());
  pool.ParallelFor(chunks.size(), [&](size_t chunk) {
    for (const Slice& slice : chunks[chunk]) {
      sums[slice.tensor] += Run(copies[slice.tensor], slice, hashes, bypasses_cache);
    }
    FinishUncachedCopies();
  });
  return hashes ? std::vector<uint64_t>(sums.begin(), sums.end()) : std::vector<uint64_t>();
}

}  // namespace ema
