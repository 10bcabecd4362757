// What one thread of each GPU kernel does. It also compiles for the host, where tests run it.
//
// `Reduce` is all that threads share: Fault(args, segment) lowers *args.fault, and Add(sum, value)
// adds to a sum. So does AddTogether, which all the threads of a block call at once.

#ifndef EMA_SERVER_COMPUTE_CUDA_KERNEL_H_
#define EMA_SERVER_COMPUTE_CUDA_KERNEL_H_

#include "common/tensor/scalars.h"
#include "server/compute/cuda/kernel_args.h"

namespace ema::gpu_kernel {

EMA_DEVICE uint32_t SegmentOf(const Args& args, int64_t tile) {
  const uint32_t* stretch = args.stretches + tile / kStretchTiles;
  uint32_t index = stretch[0];
  for (uint32_t last = stretch[1]; index < last;) {
    const uint32_t middle = last - (last - index) / 2;
    if (args.segments[middle].first_tile <= tile) {
      index = middle;
    } else {
      last = middle - 1;
    }
  }
  return index;
}

// The tile of a block of threads.
struct Tile {
  EMA_DEVICE Tile(const Args& args, int64_t number)
      : index(SegmentOf(args, number)),
        segment(args.segments[index]),
        first((number - segment.first_tile) * kTile) {}

  uint32_t index;
  const Segment& segment;  // A copy would take a dozen registers.
  int64_t first;           // In its segment.
};

// The scalars that a thread takes at once: packs of neighbouring lanes. Neighbouring threads take
// neighbouring packs.
template <int kLanesInPack, int kPacksInShare>
struct Share {
  static constexpr int kLanes = kLanesInPack;
  static constexpr int kPacks = kPacksInShare;
  static constexpr int kCount = kLanes * kPacks;
  // Whether each is sure to be there, and contiguous with the rest of its pack.
  static constexpr bool kPacked = kLanes > 1;

  EMA_DEVICE int64_t Position(int i) const {
    return first + i / kLanes * (kThreads * kLanes) + i % kLanes;
  }

  const Segment& segment;
  int64_t first;
  int packs = kPacks;  // Those before the segment's end.
};

// Calls `body` with a thread's shares of any tile. They are small, which keeps their index
// arithmetic from claiming more registers than the common case has.
template <class Body>
EMA_DEVICE void ForSmallShares(const Tile& tile, int thread, Body body) {
  using Small = Share<1, 4>;
  const int64_t left = tile.segment.count - tile.first;
  const int own =
      (static_cast<int>(left < kTile ? left : kTile) - thread + kThreads - 1) / kThreads;
  EMA_NO_UNROLL
  for (int done = 0; done < kScalarsPerThread; done += Small::kCount) {
    body(Small{tile.segment, tile.first + done * kThreads + thread, own - done});
  }
}

// The same for scalars that are read or written as A and as B, but a whole tile that is aligned is
// one share. A pack of the narrower type is then the widest load, unless one of the wider type
// would take more than two.
template <class A, class B = A, class Body>
EMA_DEVICE void ForShares(const Tile& tile, int thread, Body body) {
  if (!tile.segment.aligned || tile.first + kTile > tile.segment.count) {
    return ForSmallShares(tile, thread, body);
  }
  constexpr int kNarrow = sizeof(A) < sizeof(B) ? sizeof(A) : sizeof(B);
  constexpr int kWide = sizeof(A) + sizeof(B) - kNarrow;
  constexpr int kLanes = kWide > 2 * kNarrow ? 2 * kWidestLoad / kWide : kWidestLoad / kNarrow;
  body(Share<kLanes, kScalarsPerThread / kLanes>{tile.segment, tile.first + thread * kLanes});
}

// Where the scalar at row-major position `at` lies.
EMA_DEVICE int64_t Locate(const Axis* axes, int count, int64_t at) {
  int64_t place = 0;
  EMA_NO_UNROLL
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

template <class T>
EMA_DEVICE T InputAt(const Args& args, const Segment& segment, int64_t at) {
  const int64_t place = Locate(args.axes + segment.first_axis, segment.axes, at);
  return reinterpret_cast<const T*>(segment.data)[place];
}

// The values of a share. Those past the segment's end read as 0, and are not written.
template <class T, class Share>
struct Scalars {
  static constexpr int kPackBytes = Share::kLanes * sizeof(T);

  struct alignas(kPackBytes < kWidestLoad ? kPackBytes : kWidestLoad) Pack {
    T lane[Share::kLanes];
  };

  // `data` is contiguous.
  EMA_DEVICE void Load(const Share& share, const std::byte* data) {
    EMA_UNROLL
    for (int p = 0; p < Share::kPacks; ++p) {
      const T* place = reinterpret_cast<const T*>(data) + share.Position(p * Share::kLanes);
      pack[p] = p < share.packs ? *reinterpret_cast<const Pack*>(place) : Pack{};
    }
  }

  EMA_DEVICE void LoadInput(const Args& args, const Share& share) {
    if constexpr (Share::kPacked) {
      Load(share, share.segment.data);
    } else {
      EMA_UNROLL
      for (int p = 0; p < Share::kPacks; ++p) {
        (*this)[p] = p < share.packs ? InputAt<T>(args, share.segment, share.Position(p)) : T{};
      }
    }
  }

  EMA_DEVICE void Store(const Share& share, std::byte* data) const {
    EMA_UNROLL
    for (int p = 0; p < Share::kPacks; ++p) {
      T* place = reinterpret_cast<T*>(data) + share.Position(p * Share::kLanes);
      if (p < share.packs) *reinterpret_cast<Pack*>(place) = pack[p];
    }
  }

  EMA_DEVICE T& operator[](int i) { return pack[i / Share::kLanes].lane[i % Share::kLanes]; }

  Pack pack[Share::kPacks];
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

template <class T, class Share>
EMA_DEVICE bool AllFinite(const Args& args, const Share& share) {
  Scalars<T, Share> weights;
  weights.LoadInput(args, share);
  const bool narrows = std::is_same_v<T, double> && share.segment.target == Scalar::kFloat32;
  bool finite = true;
  EMA_UNROLL
  for (int i = 0; i < Share::kCount; ++i) {
    finite &= narrows ? IsFinite(Cast<float>(weights[i])) : IsFinite(weights[i]);
  }
  return finite;
}

// Looks for NaN, infinity, and doubles that a float shadow cannot hold.
template <class Reduce>
EMA_DEVICE void ScanThread(const Args& args, int64_t number, int thread) {
  const Tile tile(args, number);
  if (tile.segment.action == Action::kCopy) return;
  WithFloat(tile.segment.scalar, [&](auto type) {
    using T = decltype(type);
    const auto check = [&](const auto& share) {
      if (!AllFinite<T>(args, share)) Reduce::Fault(args, tile.index);
    };
    if constexpr (std::is_same_v<T, double>) {
      ForSmallShares(tile, thread, check);  // A whole share would take 32 registers.
    } else {
      ForShares<T>(tile, thread, check);
    }
  });
}

// At rate 1 the result is the weight exactly.
template <class S>
EMA_DEVICE S Lerp(S old, S weight, double rate) {
  return rate == 1 ? weight : std::fma(static_cast<S>(rate), weight - old, old);
}

// For the rare share whose sum of squares overflows, or that has a lent weight which was written
// after the scan. It goes back to memory for each scalar, and so takes few registers. Returns the
// sum of (weight - old)^2.
template <class S, class T, class Share>
EMA_DEVICE double BlendOneByOne(const Args& args, const Share& share, const Track& track) {
  S* average = reinterpret_cast<S*>(track.data + share.segment.offset);
  double sum = 0;
  EMA_NO_UNROLL
  for (int i = 0; i < Share::kCount && i < share.packs * Share::kLanes; ++i) {
    const int64_t at = share.Position(i);
    const S weight = Cast<S>(Share::kPacked ? reinterpret_cast<const T*>(share.segment.data)[at]
                                            : InputAt<T>(args, share.segment, at));
    if (!IsFinite(weight)) continue;
    const S old = average[at];
    const double wide = static_cast<double>(weight) - old;
    sum += wide * wide;
    average[at] = IsFinite(weight - old)
                      ? Lerp(old, weight, track.rate)
                      : static_cast<S>((1 - track.rate) * old + track.rate * weight);
  }
  return sum;
}

template <class S, class T, class Reduce, class Share>
EMA_DEVICE void AverageIntoTracks(const Args& args, const Share& share, int sum_part) {
  Scalars<T, Share> given;
  given.LoadInput(args, share);
  Scalars<S, Share> weights;
  EMA_UNROLL
  for (int i = 0; i < Share::kCount; ++i) weights[i] = Cast<S>(given[i]);
  uint64_t left = 0;  // A bit for each track. They are done last, when the registers are free.
  EMA_NO_UNROLL
  for (uint32_t t = 0; t < args.track_count; ++t) {
    const Track track = args.tracks[t];
    Scalars<S, Share> average;
    average.Load(share, track.data + share.segment.offset);
    S squares = 0;
    EMA_UNROLL
    for (int i = 0; i < Share::kCount; ++i) {
      const S difference = weights[i] - average[i];
      squares = std::fma(difference, difference, squares);
      average[i] = Lerp(average[i], weights[i], track.rate);
    }
    if (IsFinite(squares)) {
      average.Store(share, track.data + share.segment.offset);
    } else {
      left |= uint64_t{1} << t;
      squares = 0;
    }
    Reduce::AddTogether(args.sums + t * kSumParts + sum_part, squares);
  }
  EMA_NO_UNROLL
  for (uint32_t t = 0; left != 0; ++t, left >>= 1) {
    if ((left & 1) == 0) continue;
    Reduce::Add(args.sums + t * kSumParts + sum_part,
                BlendOneByOne<S, T>(args, share, args.tracks[t]));
  }
}

template <class T>
EMA_DEVICE void CopyToTracks(const Args& args, const Tile& tile, int thread) {
  ForShares<T>(tile, thread, [&]<class Share>(const Share& share) {
    Scalars<T, Share> values;
    values.LoadInput(args, share);
    EMA_NO_UNROLL
    for (uint32_t t = 0; t < args.track_count; ++t) {
      values.Store(share, args.tracks[t].data + share.segment.offset);
    }
  });
}

// Reads the weights once and updates every track in place, unless the scan found a fault.
template <class S, class Reduce>
EMA_DEVICE void BlendThread(const Args& args, int64_t number, int thread) {
  const Tile tile(args, number);
  if (*args.fault != kNoFault) return;
  if (tile.segment.scalar == Scalar::kByte) return CopyToTracks<uint8_t>(args, tile, thread);
  WithFloat(tile.segment.scalar, [&](auto type) {
    using T = decltype(type);
    if (tile.segment.action != Action::kAverage) return CopyToTracks<T>(args, tile, thread);
    ForShares<T, S>(tile, thread, [&](const auto& share) {
      AverageIntoTracks<S, T, Reduce>(args, share, static_cast<int>(number % kSumParts));
    });
  });
}

// False if a finite value became infinite.
template <class From, class To, class Share>
EMA_DEVICE bool CastIntoTrack(const Args& args, const Share& share) {
  Scalars<From, Share> from;
  from.Load(share, share.segment.data);
  Scalars<To, Share> to;
  bool fits = true;
  EMA_UNROLL
  for (int i = 0; i < Share::kCount; ++i) {
    to[i] = Cast<To>(from[i]);
    fits &= IsFinite(to[i]) || !IsFinite(from[i]);
  }
  to.Store(share, args.tracks[0].data + share.segment.offset);
  return fits;
}

// Casts contiguous floats into the first track.
template <class Reduce>
EMA_DEVICE void ConvertThread(const Args& args, int64_t number, int thread) {
  const Tile tile(args, number);
  WithFloat(tile.segment.scalar, [&](auto from) {
    WithFloat(tile.segment.target, [&](auto to) {
      using From = decltype(from);
      using To = decltype(to);
      ForShares<From, To>(tile, thread, [&](const auto& share) {
        if (!CastIntoTrack<From, To>(args, share)) Reduce::Fault(args, tile.index);
      });
    });
  });
}

}  // namespace ema::gpu_kernel

#endif  // EMA_SERVER_COMPUTE_CUDA_KERNEL_H_
