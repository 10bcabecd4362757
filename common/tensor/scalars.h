// Float formats, in code that gives the same bits on a GPU and on the host.

#ifndef EMA_COMMON_TENSOR_SCALARS_H_
#define EMA_COMMON_TENSOR_SCALARS_H_

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#define EMA_DEVICE __device__ __forceinline__
#define EMA_NO_UNROLL _Pragma("unroll 1")
#define EMA_UNROLL _Pragma("unroll")
#else
#define EMA_DEVICE inline
#define EMA_NO_UNROLL
#define EMA_UNROLL
#endif

namespace ema {

struct Half {
  uint16_t bits;
};
struct Brain {
  uint16_t bits;
};

template <class To, class From>
EMA_DEVICE To BitCast(From from) {
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

EMA_DEVICE bool IsFinite(float value) { return (BitCast<uint32_t>(value) << 1) < 0xFF000000U; }
EMA_DEVICE bool IsFinite(double value) { return (BitCast<uint64_t>(value) << 1 >> 53) != 0x7FF; }
EMA_DEVICE bool IsFinite(Half value) { return (value.bits & 0x7C00) != 0x7C00; }
EMA_DEVICE bool IsFinite(Brain value) { return (value.bits & 0x7F80) != 0x7F80; }

EMA_DEVICE float ToFloat(Brain value) { return BitCast<float>(uint32_t{value.bits} << 16); }

// The product corrects the exponent's bias, and is exact for subnormal numbers too.
EMA_DEVICE float ToFloat(Half value) {
  const uint32_t shifted = (value.bits & 0x7FFFU) << 13;
  const uint32_t magnitude = IsFinite(value) ? BitCast<uint32_t>(BitCast<float>(shifted) * 0x1p112F)
                                             : shifted | 0x7F800000;
  return BitCast<float>(magnitude | (value.bits & 0x8000U) << 16);
}

// Drops the low `count` bits, rounding to the nearest and in a tie to even.
EMA_DEVICE uint32_t RoundOff(uint32_t bits, int count) {
  return (bits + (1U << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

EMA_DEVICE Brain ToBrain(float value) {
  const auto bits = BitCast<uint32_t>(value);
  return {static_cast<uint16_t>((bits << 1) > 0xFF000000U ? 0x7FC0 : RoundOff(bits, 16))};
}

EMA_DEVICE Half ToHalf(float value) {
  const auto bits = BitCast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7FFFFFFF;
  uint32_t result = magnitude > 0x7F800000 ? 0x7E00 : 0x7C00;
  if (magnitude < BitCast<uint32_t>(0x1p-14F)) {
    // The last place of a float near 0.5 is that of a subnormal half, so the sum rounds it.
    result = BitCast<uint32_t>(BitCast<float>(magnitude) + 0.5F) - BitCast<uint32_t>(0.5F);
  } else if (magnitude < BitCast<uint32_t>(0x1p16F)) {
    result = RoundOff(magnitude - ((127 - 15) << 23), 13);
  }
  return {static_cast<uint16_t>(result | (bits >> 16 & 0x8000))};
}

// As Tensor.to does, it goes through float to and from a 16-bit type.
template <class To, class From>
EMA_DEVICE To Cast(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else if constexpr (std::is_class_v<From>) {
    return Cast<To>(ToFloat(value));
  } else if constexpr (std::is_same_v<To, Half>) {
    return ToHalf(static_cast<float>(value));
  } else if constexpr (std::is_same_v<To, Brain>) {
    return ToBrain(static_cast<float>(value));
  } else {
    return static_cast<To>(value);
  }
}

}  // namespace ema

#endif  // EMA_COMMON_TENSOR_SCALARS_H_
