// What one thread of each GPU kernel does. It also compiles for the host, where tests run it.
//
// `Reduce` is all that threads share: Fault(args, segment) lowers *args.fault, and Add(sum, value)
// adds to a sum. All the threads of a block call Add together.

#ifndef EMA_SERVER_COMPUTE_CUDA_KERNEL_H_
#define EMA_SERVER_COMPUTE_CUDA_KERNEL_H_

#include "common/scalars.h"
#include "server/compute/cuda/kernel_args.h"

namespace ema::gpu_kernel {

// One vector load, or two for doubles.
template <class T>
struct alignas(kLanes * sizeof(T) < kWidestLoad ? kLanes * sizeof(T) : kWidestLoad) Pack {
  T lane[kLanes];
};

// One thread's share of a tile.
struct Share {
  EMA_DEVICE Share(const Args& args, int64_t tile, int thread) {
    uint32_t end = args.segment_count;
    while (end - index > 1) {
      const uint32_t middle = index + (end - index) / 2;
      if (args.segments[middle].first_tile <= tile) {
        index = middle;
      } else {
        end = middle;
      }
    }
    segment = args.segments[index];
    first = (tile - segment.first_tile) * kTile + thread * kLanes;
    packed = segment.aligned && (tile - segment.first_tile + 1) * kTile <= segment.count;
  }

  // Neighbouring threads take neighbouring packs, so a thread's own are this far apart.
  static constexpr int kStep = kThreads * kLanes;

  uint32_t index = 0;
  Segment segment;
  int64_t first;
  bool packed;  // Whether the whole tile can be read and written as packs.
};

// Calls `body` once with all of a share that is packed. Any other is taken a pack at a time, which
// keeps its index arithmetic from claiming the registers of the common case.
template <class Body>
EMA_DEVICE void ForShare(Share& share, Body body) {
  if (share.packed) return body(std::true_type{});
  EMA_NO_UNROLL
  for (int p = 0; p < kPacks; ++p, share.first += Share::kStep) body(std::false_type{});
}

// Where the scalar at row-major position `at` lies.
EMA_DEVICE int64_t Locate(const Axis* axes, int count, int64_t at) {
  int64_t place = 0;
  for (int i = 0; i + 1 < count; ++i) {
    const int64_t size = axes[i].size;
    // A GPU divides several times faster in 32 bits.
    const int64_t rest = (at | size) >> 32 == 0
                             ? static_cast<uint32_t>(at) / static_cast<uint32_t>(size)
                             : at / size;
    place += (at - rest * size) * axes[i].stride;
    at = rest;
  }
  return count == 0 ? at : place + at * axes[count - 1].stride;
}

// The scalars of one call from ForShare. Those past the segment's end read as 0, and are not
// written.
template <class T, bool kPacked>
struct Scalars {
  static constexpr int kCount = kPacked ? kPacks * kLanes : kLanes;

  EMA_DEVICE void Load(const Share& share, const std::byte* data, const Axis* axes, int count) {
    const auto* scalars = reinterpret_cast<const T*>(data);
    if constexpr (kPacked) {
      EMA_UNROLL
      for (int p = 0; p < kPacks; ++p) {
        pack[p] = *reinterpret_cast<const Pack<T>*>(scalars + share.first + p * Share::kStep);
      }
    } else {
      EMA_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        const int64_t at = share.first + i;
        (*this)[i] = at < share.segment.count ? scalars[Locate(axes, count, at)] : T{};
      }
    }
  }

  EMA_DEVICE void LoadInput(const Args& args, const Share& share) {
    Load(share, share.segment.data, args.axes + share.segment.first_axis, share.segment.axes);
  }

  EMA_DEVICE void Store(const Share& share, std::byte* data) {
    T* scalars = reinterpret_cast<T*>(data) + share.first;
    if constexpr (kPacked) {
      EMA_UNROLL
      for (int p = 0; p < kPacks; ++p) {
        *reinterpret_cast<Pack<T>*>(scalars + p * Share::kStep) = pack[p];
      }
    } else {
      EMA_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        if (share.first + i < share.segment.count) scalars[i] = (*this)[i];
      }
    }
  }

  EMA_DEVICE T& operator[](int i) { return pack[i / kLanes].lane[i % kLanes]; }

  Pack<T> pack[kCount / kLanes];
};

// Calls `body` with a value of the float type that `scalar` names.
template <class Body>
EMA_DEVICE void WithFloat(Scalar scalar, Body body) {
  switch (scalar) {
    case Scalar::kFloat64:
      return body(double{});
    case Scalar::kFloat16:
      return body(Half{});
    case Scalar::kBFloat16:
      return body(Brain{});
    default:
      return body(float{});
  }
}

template <class T, bool kPacked>
EMA_DEVICE bool AllFinite(const Args& args, const Share& share) {
  Scalars<T, kPacked> weights;
  weights.LoadInput(args, share);
  const bool narrows = std::is_same_v<T, double> && share.segment.target == Scalar::kFloat32;
  bool finite = true;
  EMA_UNROLL
  for (int i = 0; i < weights.kCount; ++i) {
    finite &= narrows ? IsFinite(Cast<float>(weights[i])) : IsFinite(weights[i]);
  }
  return finite;
}

// Looks for NaN, infinity, and doubles that a float shadow cannot hold.
template <class Reduce>
EMA_DEVICE void ScanThread(const Args& args, int64_t tile, int thread) {
  Share share(args, tile, thread);
  if (share.segment.action == Action::kCopy) return;
  ForShare(share, [&](auto packed) {
    WithFloat(share.segment.scalar, [&](auto type) {
      if (!AllFinite<decltype(type), decltype(packed)::value>(args, share)) {
        Reduce::Fault(args, share.index);
      }
    });
  });
}

// At rate 1 the result is the weight exactly. Adds (weight - old)^2 to `sum`.
template <class S>
EMA_DEVICE S BlendScalar(S old, S weight, double rate, double& sum) {
  const S difference = weight - old;
  if (IsFinite(difference)) {
    sum += static_cast<double>(difference) * difference;
    return rate == 1 ? weight : std::fma(static_cast<S>(rate), difference, old);
  }
  // Either a lent weight was written after the scan, or finite values are that far apart.
  if (!IsFinite(weight)) return old;
  const double wide = static_cast<double>(weight) - old;
  sum += wide * wide;
  return static_cast<S>((1 - rate) * old + rate * weight);
}

template <class S, bool kPacked, class Reduce>
EMA_DEVICE void AverageIntoTracks(const Args& args, const Share& share, int slot) {
  Scalars<S, kPacked> weights;
  WithFloat(share.segment.scalar, [&](auto type) {
    Scalars<decltype(type), kPacked> narrow;
    narrow.LoadInput(args, share);
    EMA_UNROLL
    for (int i = 0; i < weights.kCount; ++i) weights[i] = Cast<S>(narrow[i]);
  });
  EMA_NO_UNROLL
  for (uint32_t t = 0; t < args.track_count; ++t) {
    const Track track = args.tracks[t];
    Scalars<S, kPacked> average;
    average.Load(share, track.data + share.segment.offset, nullptr, 0);
    double sum = 0;
    EMA_UNROLL
    for (int i = 0; i < weights.kCount; ++i) {
      average[i] = BlendScalar(average[i], weights[i], track.rate, sum);
    }
    average.Store(share, track.data + share.segment.offset);
    Reduce::Add(args.sums + t * kSumSlots + slot, sum);
  }
}

template <class T, bool kPacked>
EMA_DEVICE void CopyToTracks(const Args& args, const Share& share) {
  Scalars<T, kPacked> values;
  values.LoadInput(args, share);
  EMA_NO_UNROLL
  for (uint32_t t = 0; t < args.track_count; ++t) {
    values.Store(share, args.tracks[t].data + share.segment.offset);
  }
}

// Reads the weights once and updates every track in place, unless the scan found a fault.
template <class S, class Reduce>
EMA_DEVICE void BlendThread(const Args& args, int64_t tile, int thread) {
  if (*args.fault != kNoFault) return;
  Share share(args, tile, thread);
  ForShare(share, [&](auto packed) {
    if (share.segment.action == Action::kAverage) {
      AverageIntoTracks<S, decltype(packed)::value, Reduce>(args, share,
                                                            static_cast<int>(tile % kSumSlots));
    } else if (share.segment.scalar == Scalar::kByte) {
      CopyToTracks<uint8_t, decltype(packed)::value>(args, share);
    } else {
      WithFloat(share.segment.scalar, [&](auto type) {
        CopyToTracks<decltype(type), decltype(packed)::value>(args, share);
      });
    }
  });
}

// False if a finite value became infinite.
template <class From, class To, bool kPacked>
EMA_DEVICE bool CastIntoTrack(const Args& args, const Share& share) {
  Scalars<From, kPacked> from;
  from.Load(share, share.segment.data, nullptr, 0);
  Scalars<To, kPacked> to;
  bool fits = true;
  EMA_UNROLL
  for (int i = 0; i < from.kCount; ++i) {
    to[i] = Cast<To>(from[i]);
    fits &= IsFinite(to[i]) || !IsFinite(from[i]);
  }
  to.Store(share, args.tracks[0].data + share.segment.offset);
  return fits;
}

// Casts contiguous floats into the first track.
template <class Reduce>
EMA_DEVICE void ConvertThread(const Args& args, int64_t tile, int thread) {
  Share share(args, tile, thread);
  ForShare(share, [&](auto packed) {
    WithFloat(share.segment.scalar, [&](auto from) {
      WithFloat(share.segment.target, [&](auto to) {
        if (!CastIntoTrack<decltype(from), decltype(to), decltype(packed)::value>(args, share)) {
          Reduce::Fault(args, share.index);
        }
      });
    });
  });
}

}  // namespace ema::gpu_kernel

#endif  // EMA_SERVER_COMPUTE_CUDA_KERNEL_H_
