#include "common/os/uncached_copy.h"

#include <algorithm>
#include <cstring>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace ema {
namespace {

// To add these to the exponents carries into the sign of a float whose exponent is all ones.
uint64_t LowestOf(uint64_t exponents) { return exponents & ~(exponents << 1); }
uint64_t SignsOf(uint64_t exponents) { return (exponents << 1) & ~exponents; }

}  // namespace

bool CopyFinite(const std::byte* in, int64_t bytes, std::byte* out, uint64_t exponents) {
  using Words = uint64_t __attribute__((vector_size(16)));
  constexpr int64_t kPiece = int64_t{8} << 10;  // It is checked in the first-level cache.
  constexpr auto kStep = static_cast<int64_t>(sizeof(Words));
  Words carries{};
  const auto check = [&](const std::byte* data, int64_t size) {
    Words words{};
    std::memcpy(&words, data, size);
    carries |= (words & exponents) + LowestOf(exponents);
  };
  for (int64_t done = 0; done < bytes;) {
    const int64_t end = exponents == 0 ? bytes : std::min(done + kPiece, bytes);
    std::memcpy(out + done, in + done, end - done);
    if (exponents == 0) break;
#pragma GCC unroll 4
    for (; done + kStep <= end; done += kStep) check(out + done, kStep);
    if (done < end) check(out + done, end - done);
    done = end;
  }
  return ((carries[0] | carries[1]) & SignsOf(exponents)) == 0;
}

#ifdef __SSE2__

// It takes under half of memcpy's time on an EPYC, and two thirds on an Emerald Rapids Xeon, whose
// line of cores is told by its fp16. Other CPUs differ, and are not measured.
bool UncachedCopyIsFaster() {
  return __builtin_cpu_is("amd") || __builtin_cpu_supports("avx512fp16");
}

bool CopyFiniteUncached(const std::byte* in, int64_t bytes, std::byte* out, uint64_t exponents) {
  constexpr int64_t kLine = 64;
  constexpr int64_t kAhead = 2048;
  // Only whole lines are streamed, since the memory would have to be read to merge a part of one.
  int64_t done = std::min(bytes, static_cast<int64_t>(-reinterpret_cast<uintptr_t>(out) % kLine));
  const bool head_is_finite = CopyFinite(in, done, out, exponents);
  const __m128i mask = _mm_set1_epi64x(static_cast<int64_t>(exponents));
  const __m128i lowest = _mm_set1_epi64x(static_cast<int64_t>(LowestOf(exponents)));
  __m128i carries = _mm_setzero_si128();
  for (; done + kLine <= bytes; done += kLine) {
    if (done + kAhead < bytes) __builtin_prefetch(in + done + kAhead);
    const auto* from = reinterpret_cast<const __m128i*>(in + done);
    auto* to = reinterpret_cast<__m128i*>(out + done);
#pragma GCC unroll 4
    for (size_t i = 0; i < kLine / sizeof(__m128i); ++i) {
      const __m128i words = _mm_loadu_si128(from + i);
      _mm_stream_si128(to + i, words);
      carries |= (words & mask) + lowest;
    }
  }
  return CopyFinite(in + done, bytes - done, out + done, exponents) && head_is_finite &&
         (static_cast<uint64_t>(carries[0] | carries[1]) & SignsOf(exponents)) == 0;
}

void FinishUncachedCopies() { _mm_sfence(); }

#else

bool UncachedCopyIsFaster() { return false; }
bool CopyFiniteUncached(const std::byte* in, int64_t bytes, std::byte* out, uint64_t exponents) {
  return CopyFinite(in, bytes, out, exponents);
}
void FinishUncachedCopies() {}

#endif

}  // namespace ema
