// Highway compiles this file once for each instruction set and picks one at run time.

#include "server/compute/kernel.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <type_traits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "server/compute/kernel.cc"
#include "hwy/foreach_target.h"  // Must come before highway.h.

#include "hwy/cache_control.h"
#include "hwy/highway.h"

#if HWY_ARCH_X86
#include <xmmintrin.h>
#endif

HWY_BEFORE_NAMESPACE();
namespace ema::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

enum class Half : uint16_t {};
enum class Brain : uint16_t {};

// One 512-bit vector of floats. It bounds the arrays below on every target.
constexpr size_t kMaxLanes = 16;
// Hardware prefetchers stop at the end of each 4 KiB page, so the loop reaches across.
constexpr size_t kPrefetchBytes = 1024;

template <class T>
using Tag = hn::CappedTag<T, kMaxLanes>;

// The address may lie past the array, so it is not computed as a pointer. A prefetch never faults.
HWY_INLINE void PrefetchAhead(const void* address) {
  const uintptr_t ahead = reinterpret_cast<uintptr_t>(address) + kPrefetchBytes;
  hwy::Prefetch(reinterpret_cast<const char*>(ahead));  // NOLINT(performance-no-int-to-ptr)
}

template <class D>
HWY_INLINE hn::Vec<D> LoadFloats(D d, const Half* in) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2 && !defined(HWY_DISABLE_F16C)
  const hn::Rebind<uint16_t, D> d16;
  const auto bits = hn::LoadU(d16, reinterpret_cast<const uint16_t*>(in));
  return hn::PromoteTo(d, hn::BitCast(hn::Rebind<hwy::float16_t, D>(), bits));
#else
  // Where PromoteTo is emulated, it turns NaN and infinity into finite numbers.
  const hn::RebindToSigned<D> di;
  const hn::Rebind<uint16_t, D> d16;
  const auto bits = hn::PromoteTo(di, hn::LoadU(d16, reinterpret_cast<const uint16_t*>(in)));
  const auto magnitude = hn::And(bits, hn::Set(di, 0x7FFF));
  const auto normal = hn::Add(hn::ShiftLeft<13>(magnitude), hn::Set(di, (127 - 15) << 23));
  const auto subnormal = hn::Mul(hn::ConvertTo(d, magnitude), hn::Set(d, 0x1p-24F));
  const auto special =
      hn::IfThenElseZero(hn::Gt(magnitude, hn::Set(di, 0x7BFF)), hn::Set(di, 0x7F800000));
  const auto value = hn::IfThenElse(hn::Lt(magnitude, hn::Set(di, 0x400)),
                                    hn::BitCast(di, subnormal), hn::Or(normal, special));
  const auto sign =
      hn::ShiftLeft<16>(hn::BitCast(hn::RebindToUnsigned<D>(), hn::Xor(bits, magnitude)));
  return hn::Or(hn::BitCast(d, value), hn::BitCast(d, sign));
#endif
}

template <class D>
HWY_INLINE hn::Vec<D> LoadFloats(D d, const Brain* in) {
  const hn::Rebind<uint16_t, D> d16;
  const auto bits = hn::LoadU(d16, reinterpret_cast<const uint16_t*>(in));
  return hn::BitCast(d, hn::ShiftLeft<16>(hn::PromoteTo(hn::RebindToUnsigned<D>(), bits)));
}

template <class D>
HWY_INLINE hn::Vec<D> LoadFloats(D d, const float* in) {
  return hn::LoadU(d, in);
}

// Not DemoteTo, which clamps infinity to the largest float where it is emulated.
template <class D>
HWY_INLINE hn::Vec<D> LoadFloats(D d, const double* in) {
  std::array<float, kMaxLanes> narrow;
  for (size_t i = 0; i < hn::Lanes(d); ++i) narrow[i] = static_cast<float>(in[i]);
  return hn::LoadU(d, narrow.data());
}

// Loads weights of any type as the shadow's type.
template <class D, class W>
HWY_INLINE hn::Vec<D> LoadWeights(D d, const W* in) {
  if constexpr (std::is_same_v<hn::TFromD<D>, float>) {
    return LoadFloats(d, in);
  } else if constexpr (std::is_same_v<W, double>) {
    return hn::LoadU(d, in);
  } else {
    return hn::PromoteTo(d, LoadFloats(hn::Rebind<float, D>(), in));
  }
}

// Blends whole vectors. Returns the sum of (weights - from)^2, or 0 when copying. A weight that is
// not finite makes the sum so too, which makes the check free.
template <bool kCopy, bool kBypassCache, class S, class W>
double BlendVectors(const W* weights, const S* from, S* to, size_t count, S rate) {
  const Tag<S> d;
  const auto rates = hn::Set(d, rate);
  auto sum = hn::Zero(d);
  for (size_t i = 0; i < count; i += hn::Lanes(d)) {
    PrefetchAhead(weights + i);
    auto value = LoadWeights(d, weights + i);
    if constexpr (kCopy) {
      sum = hn::MulAdd(value, hn::Zero(d), sum);
    } else {
      PrefetchAhead(from + i);
      const auto old = hn::LoadU(d, from + i);
      const auto difference = hn::Sub(value, old);
      sum = hn::MulAdd(difference, difference, sum);
      value = hn::MulAdd(rates, difference, old);
    }
    if constexpr (kBypassCache) {
      hn::Stream(value, d, to + i);
    } else {
      hn::StoreU(value, d, to + i);
    }
  }
  return hn::GetLane(hn::SumOfLanes(d, sum));
}

// The tail takes the same instructions as the rest, so that it is rounded in the same way.
template <bool kCopy, class S, class W>
double BlendRange(const W* weights, const S* from, S* to, size_t count, S rate, bool bypass_cache) {
  const size_t lanes = hn::Lanes(Tag<S>());
  const size_t whole = count - count % lanes;
  const bool aligned = reinterpret_cast<uintptr_t>(to) % (lanes * sizeof(S)) == 0;
  const double sum = bypass_cache && aligned
                         ? BlendVectors<kCopy, true>(weights, from, to, whole, rate)
                         : BlendVectors<kCopy, false>(weights, from, to, whole, rate);
  if (whole == count) return sum;
  std::array<W, kMaxLanes> last_weights{};
  std::array<S, kMaxLanes> last{};
  std::copy(weights + whole, weights + count, last_weights.begin());
  if constexpr (!kCopy) std::copy(from + whole, from + count, last.begin());
  const double rest =
      BlendVectors<kCopy, false>(last_weights.data(), last.data(), last.data(), lanes, rate);
  std::copy_n(last.begin(), count - whole, to + whole);
  return sum + rest;
}

// The sum was not finite. Either a weight is not, or finite values are so far apart that their
// difference or its square overflowed; those results are then computed another way.
template <class S, class W>
KernelResult Recheck(const W* weights, const S* from, S* to, size_t count, double rate) {
  hwy::FlushStream();
  double squared_distance = 0;
  for (size_t i = 0; i < count; ++i) {
    S weight;
    if (std::isnan(BlendRange<true, S>(weights + i, nullptr, &weight, 1, 1, false))) return {};
    if (!std::isfinite(to[i])) to[i] = static_cast<S>((1 - rate) * from[i] + rate * weight);
    const double distance = static_cast<double>(weight) - to[i];
    squared_distance += distance * distance;
  }
  return {true, squared_distance};
}

template <class S, class W>
KernelResult Blend(const KernelArgs& args, const W* weights) {
  const auto* from = reinterpret_cast<const S*>(args.from);
  auto* to = reinterpret_cast<S*>(args.to);
  if (args.rate == 1) {
    return {BlendRange<true, S>(weights, from, to, args.count, 1, args.bypass_cache) == 0, 0};
  }
  const double sum = BlendRange<false>(weights, from, to, args.count, static_cast<S>(args.rate),
                                       args.bypass_cache);
  if (!std::isfinite(sum)) return Recheck(weights, from, to, args.count, args.rate);
  return {true, sum * (1 - args.rate) * (1 - args.rate)};
}

// Calls `use` with a pointer of the real float type `dtype`.
template <class Use>
auto WithType(const std::byte* data, Dtype dtype, Use use) {
  switch (dtype) {
    case Dtype::kFloat16:
      return use(reinterpret_cast<const Half*>(data));
    case Dtype::kBFloat16:
      return use(reinterpret_cast<const Brain*>(data));
    case Dtype::kFloat64:
      return use(reinterpret_cast<const double*>(data));
    default:
      return use(reinterpret_cast<const float*>(data));
  }
}

KernelResult Run(const KernelArgs& args) {
  return WithType(args.weights, args.weights_dtype, [&](const auto* weights) {
    return args.shadow_dtype == Dtype::kFloat32 ? Blend<float>(args, weights)
                                                : Blend<double>(args, weights);
  });
}

template <class S, class W>
void AccumulateVectors(const W* values, const S* origin, S* to, size_t count, S weight) {
  const Tag<S> d;
  const auto weights = hn::Set(d, weight);
  for (size_t i = 0; i < count; i += hn::Lanes(d)) {
    const auto difference = hn::Sub(LoadWeights(d, values + i), hn::LoadU(d, origin + i));
    hn::StoreU(hn::MulAdd(weights, difference, hn::LoadU(d, to + i)), d, to + i);
  }
}

template <class S, class W>
void AccumulateRange(const AccumulateArgs& args, const W* values) {
  const auto* origin = reinterpret_cast<const S*>(args.origin);
  auto* to = reinterpret_cast<S*>(args.to);
  const auto weight = static_cast<S>(args.weight);
  const size_t lanes = hn::Lanes(Tag<S>());
  const size_t rest = args.count % lanes;
  const size_t whole = args.count - rest;
  AccumulateVectors(values, origin, to, whole, weight);
  if (rest == 0) return;
  std::array<W, kMaxLanes> last_values{};
  std::array<S, kMaxLanes> last_origin{};
  std::array<S, kMaxLanes> last{};
  std::copy_n(values + whole, rest, last_values.begin());
  std::copy_n(origin + whole, rest, last_origin.begin());
  std::copy_n(to + whole, rest, last.begin());
  AccumulateVectors(last_values.data(), last_origin.data(), last.data(), lanes, weight);
  std::copy_n(last.begin(), rest, to + whole);
}

void Accumulate(const AccumulateArgs& args) {
  WithType(args.values, args.values_dtype, [&](const auto* values) {
    args.shadow_dtype == Dtype::kFloat32 ? AccumulateRange<float>(args, values)
                                         : AccumulateRange<double>(args, values);
  });
}

template <class S>
double LargestOf(const S* values, size_t count) {
  const Tag<S> d;
  auto most = hn::Zero(d);
  size_t i = 0;
  for (; i + hn::Lanes(d) <= count; i += hn::Lanes(d)) {
    most = hn::Max(most, hn::Abs(hn::LoadU(d, values + i)));
  }
  S largest = hn::GetLane(hn::MaxOfLanes(d, most));
  for (; i < count; ++i) largest = std::max(largest, std::abs(values[i]));
  return largest;
}

double Largest(const std::byte* data, Dtype dtype, int64_t count) {
  return dtype == Dtype::kFloat32 ? LargestOf(reinterpret_cast<const float*>(data), count)
                                  : LargestOf(reinterpret_cast<const double*>(data), count);
}

const char* Target() { return hwy::TargetName(HWY_TARGET); }

}  // namespace
}  // namespace ema::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ema {

HWY_EXPORT(Run);
HWY_EXPORT(Accumulate);
HWY_EXPORT(Largest);
HWY_EXPORT(Target);

KernelResult RunKernel(const KernelArgs& args) {
#if HWY_ARCH_X86
  // Many x86 CPUs take a hundred times longer over a denormal number, and the average of a weight
  // that stays 0 ends as one. A copy stays exact.
  constexpr unsigned kDenormalsAreZero = 0x8040;
  if (args.rate != 1) {
    const unsigned modes = _mm_getcsr();
    _mm_setcsr(modes | kDenormalsAreZero);
    const KernelResult result = HWY_DYNAMIC_DISPATCH(Run)(args);
    _mm_setcsr(modes);
    return result;
  }
#endif
  return HWY_DYNAMIC_DISPATCH(Run)(args);
}

void FlushKernelStores() { hwy::FlushStream(); }

bool KernelAllFinite(const std::byte* data, Dtype dtype, int64_t count, Dtype shadow) {
  // The copy path checks what it reads, and its output stays in the first-level cache.
  std::array<double, 1024> discarded;
  KernelArgs args{.weights_dtype = dtype,
                  .to = reinterpret_cast<std::byte*>(discarded.data()),
                  .shadow_dtype = dtype == Dtype::kFloat64 ? shadow : Dtype::kFloat32,
                  .rate = 1};
  for (int64_t first = 0; first < count; first += args.count) {
    args.weights = data + first * DtypeSize(dtype);
    args.count = std::min<int64_t>(discarded.size(), count - first);
    if (!RunKernel(args).finite) return false;
  }
  return true;
}

void KernelAccumulate(const AccumulateArgs& args) { HWY_DYNAMIC_DISPATCH(Accumulate)(args); }

double KernelLargest(const std::byte* data, Dtype dtype, int64_t count) {
  return HWY_DYNAMIC_DISPATCH(Largest)(data, dtype, count);
}

const char* KernelTarget() { return HWY_DYNAMIC_DISPATCH(Target)(); }

}  // namespace ema
#endif  // HWY_ONCE
