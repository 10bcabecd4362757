// A launch runs the kernel's own code on the host, once every range in its table has been checked.

#include <array>
#include <chrono>
#include <cstring>
#include <fstream>
#include <map>
#include <optional>
#include <thread>
#include <vector>

#include "tests/support/cuda_double/double.h"
#include "tests/support/cuda_double/host_grid.h"

namespace ema::cuda {
namespace {

using gpu_kernel::Args;
using gpu_kernel::HostKernel;
using gpu_kernel::Segment;

constexpr uint32_t kFatbinMagic = 0xBA55ED50;

int64_t SizeOf(gpu_kernel::Scalar scalar) {
  return std::array{4, 8, 2, 2, 1}.at(static_cast<size_t>(scalar));
}

// Turns a GPU address into the host's.
template <class T>
bool Translate(int gpu, T*& address, int64_t count) {
  if (count == 0) return true;
  address = reinterpret_cast<T*>(Resolve(gpu, address, count * static_cast<int64_t>(sizeof(T))));
  return address != nullptr;
}

void Stall() {
  if (!IsSet("stall")) return;
  std::ofstream(FileNamed("stalled")) << '\n';
  while (IsSet("stall")) std::this_thread::sleep_for(std::chrono::milliseconds(2));
}

void Run(HostKernel kernel, Args args, int gpu, int64_t tiles) {
  if (IsSet("illegal")) return Spoil();
  const int64_t stretches = (tiles + gpu_kernel::kStretchTiles - 1) / gpu_kernel::kStretchTiles;
  if (!Translate(gpu, args.stretches, stretches + 1)) return;
  const uint32_t last = args.stretches[stretches];
  if (!Translate(gpu, args.segments, last + 1) || !Translate(gpu, args.tracks, args.track_count) ||
      !Translate(gpu, args.fault, 1) ||
      !Translate(gpu, args.sums, args.track_count * gpu_kernel::kSumParts) ||
      !Translate(gpu, args.axes, args.segments[last].first_axis + args.segments[last].axes)) {
    return;
  }
  if (kernel == gpu_kernel::kBlendFloat || kernel == gpu_kernel::kBlendDouble) Stall();
  std::vector<Segment> segments(args.segments, args.segments + last + 1);
  int64_t written = 0;
  for (Segment& segment : segments) {
    int64_t extent = segment.axes == 0 ? segment.count : 1;
    for (uint32_t i = segment.first_axis; i < segment.first_axis + segment.axes; ++i) {
      extent += (args.axes[i].size - 1) * args.axes[i].stride;
    }
    if (!Translate(gpu, segment.data, extent * SizeOf(segment.scalar))) return;
    written = std::max(written, segment.offset + segment.count * SizeOf(segment.target));
  }
  std::vector<gpu_kernel::Track> tracks(args.tracks, args.tracks + args.track_count);
  for (gpu_kernel::Track& track : tracks) {
    if (!Translate(gpu, track.data, written)) return;
  }
  args.segments = segments.data();
  args.tracks = tracks.data();
  gpu_kernel::RunTiles(kernel, args, 0, tiles);
}

}  // namespace

int cuModuleLoadData(void** module, const void* image) {
  EMA_DOUBLE_ENTER();
  *module = const_cast<void*>(image);
  return std::memcmp(image, &kFatbinMagic, sizeof(kFatbinMagic)) == 0 ? 0 : kInvalidValue;
}

int cuModuleGetFunction(void** function, void* /*module*/, const char* name) {
  EMA_DOUBLE_ENTER();
  const std::map<std::string, HostKernel> kernels = {
      {gpu_kernel::kScanKernel, gpu_kernel::kScan},
      {gpu_kernel::kBlendFloatKernel, gpu_kernel::kBlendFloat},
      {gpu_kernel::kBlendDoubleKernel, gpu_kernel::kBlendDouble},
      {gpu_kernel::kConvertKernel, gpu_kernel::kConvert}};
  *function = reinterpret_cast<void*>(kernels.at(name));
  return 0;
}

int cuLaunchKernel(void* function, unsigned blocks, unsigned /*y*/, unsigned /*z*/,
                   unsigned threads, unsigned /*y*/, unsigned /*z*/, unsigned /*shared*/,
                   void* stream, void** arguments, void** /*extra*/) {
  EMA_DOUBLE_ENTER();
  if (blocks == 0 || threads != gpu_kernel::kThreads) {
    return Violation("a launch of the wrong shape");
  }
  std::ofstream(FileNamed("launches"), std::ios::app) << '.';
  return Enqueue(stream, [=, args = *static_cast<Args*>(arguments[0]), gpu = CurrentGpu()] {
    Run(reinterpret_cast<HostKernel>(function), args, gpu, blocks);
  });
}

}  // namespace ema::cuda
