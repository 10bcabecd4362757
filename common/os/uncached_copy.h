// Copies that look for NaN on the way. Streaming stores write memory without reading it into the
// cache first.

#ifndef EMA_COMMON_OS_UNCACHED_COPY_H_
#define EMA_COMMON_OS_UNCACHED_COPY_H_

#include <cstddef>
#include <cstdint>

namespace ema {

// Whether on this CPU that is known to be the faster way to fill memory that is not in the cache.
bool UncachedCopyIsFaster();

// Both copy floats, and return false if one is NaN or infinite. `exponents` has the exponents' bits
// of eight bytes of them, or 0 for bytes that need no check. `out` is aligned for one.
bool CopyFinite(const std::byte* in, int64_t bytes, std::byte* out, uint64_t exponents);
// Other threads may see the bytes of these two only after this thread's FinishUncachedCopies.
bool CopyFiniteUncached(const std::byte* in, int64_t bytes, std::byte* out, uint64_t exponents);
inline void CopyUncached(const std::byte* in, int64_t bytes, std::byte* out) {
  CopyFiniteUncached(in, bytes, out, 0);
}
void FinishUncachedCopies();

}  // namespace ema

#endif  // EMA_COMMON_OS_UNCACHED_COPY_H_
