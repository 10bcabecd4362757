// Copying with streaming stores, which write memory without reading it into the cache first.

#ifndef EMA_COMMON_OS_UNCACHED_COPY_H_
#define EMA_COMMON_OS_UNCACHED_COPY_H_

#include <cstddef>
#include <cstdint>

namespace ema {

// Whether on this CPU that is known to be the faster way to fill memory that is not in the cache.
bool UncachedCopyIsFaster();

// As memcpy, but other threads may see the bytes only after this thread's FinishUncachedCopies.
void CopyUncached(const std::byte* in, int64_t bytes, std::byte* out);
void FinishUncachedCopies();

}  // namespace ema

#endif  // EMA_COMMON_OS_UNCACHED_COPY_H_
