#include "common/os/uncached_copy.h"

#include <algorithm>
#include <cstring>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace ema {

#ifdef __SSE2__

// It takes under half of memcpy's time on an EPYC, and two thirds on an Emerald Rapids Xeon, whose
// line of cores is told by its fp16. Other CPUs differ, and are not measured.
bool UncachedCopyIsFaster() {
  return __builtin_cpu_is("amd") || __builtin_cpu_supports("avx512fp16");
}

void CopyUncached(const std::byte* in, int64_t bytes, std::byte* out) {
  constexpr int64_t kLine = 64;
  constexpr int64_t kAhead = 2048;
  // Only whole lines are streamed, since the memory would have to be read to merge a part of one.
  int64_t done = std::min(bytes, static_cast<int64_t>(-reinterpret_cast<uintptr_t>(out) % kLine));
  std::memcpy(out, in, done);
  for (; done + kLine <= bytes; done += kLine) {
    if (done + kAhead < bytes) __builtin_prefetch(in + done + kAhead);
    const auto* from = reinterpret_cast<const __m128i*>(in + done);
    auto* to = reinterpret_cast<__m128i*>(out + done);
#pragma GCC unroll 4
    for (size_t i = 0; i < kLine / sizeof(__m128i); ++i) {
      _mm_stream_si128(to + i, _mm_loadu_si128(from + i));
    }
  }
  std::memcpy(out + done, in + done, bytes - done);
}

void FinishUncachedCopies() { _mm_sfence(); }

#else

bool UncachedCopyIsFaster() { return false; }
void CopyUncached(const std::byte* in, int64_t bytes, std::byte* out) {
  std::memcpy(out, in, bytes);
}
void FinishUncachedCopies() {}

#endif

}  // namespace ema
