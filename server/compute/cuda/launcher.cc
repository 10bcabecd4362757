#include "server/compute/cuda/launcher.h"

#include <cstring>
#include <numeric>

#include "common/base/status.h"
#include "common/schedule/schedule.h"
#include "common/tensor/tensor.h"

namespace ema {
namespace {

using gpu_kernel::kSumParts;

static_assert(kMaxTracks <= 64, "the blend kernel keeps a bit for each track");

constexpr int64_t kResultBytes = (kMaxTracks * kSumParts + 1) * sizeof(double);

// Appends `items` to what will be copied to the GPU, and returns their offset.
template <class T>
int64_t Append(std::vector<std::byte>& image, std::span<const T> items) {
  const int64_t offset = RoundUp(std::ssize(image), alignof(T));
  const std::span<const std::byte> bytes = std::as_bytes(items);
  image.resize(offset);
  image.insert(image.end(), bytes.begin(), bytes.end());
  return offset;
}

}  // namespace

absl::StatusOr<Launcher> Launcher::Create(const cuda::Gpu& gpu) {
  Launcher launcher(gpu);
  EMA_ASSIGN_OR_RETURN(launcher.stream_, gpu.NewStream());
  EMA_ASSIGN_OR_RETURN(launcher.done_, gpu.NewEvent());
  EMA_ASSIGN_OR_RETURN(launcher.scratch_, gpu.Allocate(kScratchBytes));
  EMA_RETURN_IF_ERROR(launcher.ReserveTable(1));
  EMA_ASSIGN_OR_RETURN(launcher.results_, Mapping::Anonymous(kResultBytes));
  // Without the pin, the thread spins instead of sleeping while the kernels run.
  launcher.results_pin_ = gpu.Pin(launcher.results_.data(), kResultBytes).value_or(nullptr);
  return launcher;
}

absl::Status Launcher::ReserveTable(int64_t bytes) {
  if (bytes <= table_bytes_) return absl::OkStatus();
  bytes = RoundUp(bytes, cuda::kBlockBytes);
  EMA_ASSIGN_OR_RETURN(table_, gpu_.Allocate(bytes));
  table_bytes_ = bytes;
  return absl::OkStatus();
}

absl::Status Launcher::ToGpu(std::byte* to, const std::byte* host, int64_t bytes) const {
  return gpu_.Copy(cuda::Direction::kToGpu, to, host, bytes, stream_.get());
}

absl::Status Launcher::ToHost(std::byte* host, const std::byte* from, int64_t bytes) const {
  return gpu_.Copy(cuda::Direction::kToHost, host, from, bytes, stream_.get());
}

absl::Status Launcher::Wait() const { return gpu_.Finish(stream_.get(), done_); }

absl::StatusOr<Launcher::Outcome> Launcher::Run(std::initializer_list<void*> kernels,
                                                const WorkTable& table,
                                                std::span<const gpu_kernel::Track> tracks) {
  Outcome outcome{.sums = std::vector<double>(tracks.size())};
  if (table.tiles == 0) return outcome;

  // The sums and the fault come first, and are read back together.
  uint32_t fault = gpu_kernel::kNoFault;
  std::vector<std::byte> image(tracks.size() * kSumParts * sizeof(double));
  const int64_t fault_at = Append<uint32_t>(image, {&fault, 1});
  const int64_t tracks_at = Append(image, tracks);
  const int64_t segments_at = Append<gpu_kernel::Segment>(image, table.segments);
  const int64_t stretches_at = Append<uint32_t>(image, table.stretches);
  const int64_t axes_at = Append<gpu_kernel::Axis>(image, table.axes);
  EMA_RETURN_IF_ERROR(ReserveTable(std::ssize(image)));
  std::byte* base = table_.get();
  EMA_RETURN_IF_ERROR(ToGpu(base, image.data(), std::ssize(image)));

  gpu_kernel::Args args{reinterpret_cast<const gpu_kernel::Segment*>(base + segments_at),
                        reinterpret_cast<const uint32_t*>(base + stretches_at),
                        reinterpret_cast<const gpu_kernel::Axis*>(base + axes_at),
                        reinterpret_cast<const gpu_kernel::Track*>(base + tracks_at),
                        static_cast<uint32_t>(tracks.size()),
                        reinterpret_cast<uint32_t*>(base + fault_at),
                        reinterpret_cast<double*>(base)};
  for (void* kernel : kernels) {
    EMA_RETURN_IF_ERROR(
        gpu_.Launch(kernel, table.tiles, gpu_kernel::kThreads, &args, stream_.get()));
  }
  EMA_RETURN_IF_ERROR(ToHost(results_.data(), base, fault_at + sizeof(fault)));
  EMA_RETURN_IF_ERROR(Wait());

  const auto* parts = reinterpret_cast<const double*>(results_.data());
  std::memcpy(&fault, results_.data() + fault_at, sizeof(fault));
  if (fault != gpu_kernel::kNoFault) outcome.fault = table.tags.at(fault);
  for (size_t i = 0; i < tracks.size(); ++i) {
    outcome.sums[i] = std::accumulate(&parts[i * kSumParts], &parts[(i + 1) * kSumParts], 0.0);
  }
  return outcome;
}

}  // namespace ema
