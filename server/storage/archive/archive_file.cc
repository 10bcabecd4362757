#include "server/storage/archive/archive_file.h"

#include <algorithm>
#include <array>
#include <limits>
#include <numeric>
#include <utility>

#include "common/base/hash.h"
#include "common/base/status.h"
#include "server/compute/kernel.h"

namespace ema {
namespace {

constexpr size_t kWriteBytes = size_t{1} << 20;

bool IsNarrowed(const Layout& layout, size_t tensor, Dtype dtype) {
  const Dtype stored = layout.StoredDtype(tensor);
  return layout.manifest[tensor].rule == Rule::kAverage && IsFloat(stored) &&
         DtypeSize(dtype) < DtypeSize(stored);
}

// A tensor that is subnormal throughout would lose its digits, as one that is too large would.
bool Fits(double largest, Dtype dtype) {
  constexpr double kLargestFloat16 = 65504;
  constexpr double kLeastNormalFloat16 = 0x1p-14;
  constexpr double kLargestBfloat16 = 0x1.fep127;
  if (largest == 0) return true;
  if (dtype == Dtype::kFloat16) return largest >= kLeastNormalFloat16 && largest <= kLargestFloat16;
  return largest >= std::numeric_limits<float>::min() &&
         largest <=
             (dtype == Dtype::kFloat32 ? std::numeric_limits<float>::max() : kLargestBfloat16);
}

std::vector<int64_t> WideTensors(const VersionPart& part, Dtype dtype) {
  std::vector<int64_t> wide;
  if (!part.track) return wide;
  const Layout& layout = *part.version.layout;
  for (const size_t i : layout.pushed) {
    if (IsNarrowed(layout, i, dtype) && !Fits(KernelLargest(part.version.DataOf(*part.track, i),
                                                            layout.shadow, ScalarsOf(layout, i)),
                                              dtype)) {
      wide.push_back(static_cast<int64_t>(i));
    }
  }
  return wide;
}

}  // namespace

uint64_t PieceChecksum(const std::byte* data, int64_t bytes, int64_t piece) {
  return XXH3_64bits_withSeed(data, bytes, piece);
}

int64_t ScalarsOf(const Layout& layout, size_t tensor) {
  return layout.StoredBytes(tensor) / DtypeSize(ScalarDtype(layout.StoredDtype(tensor)));
}

FilePlan ArchivePlan(const Layout& layout, bool of_track, Dtype dtype,
                     const std::vector<int64_t>& wide) {
  return {layout, of_track, [&](size_t i) {
            const bool narrow = IsNarrowed(layout, i, dtype) &&
                                !std::ranges::binary_search(wide, static_cast<int64_t>(i));
            return narrow ? dtype : layout.StoredDtype(i);
          }};
}

absl::StatusOr<FileSum> WriteArchiveFile(FileSystem& files, const std::string& path,
                                         const VersionPart& from, Dtype dtype,
                                         std::map<std::string, std::string> metadata,
                                         HostDevice& host) {
  const Layout& layout = *from.version.layout;
  FileSum sum{.wide = WideTensors(from, dtype)};
  const FilePlan plan = ArchivePlan(layout, from.track.has_value(), dtype, sum.wide);
  std::string opening = plan.Opening(std::move(metadata));
  sum.bytes = std::ssize(opening) + plan.data_bytes;
  EMA_ASSIGN_OR_RETURN(const std::unique_ptr<NewFile> file, files.Create(path));
  EMA_RETURN_IF_ERROR(file->Append(std::array{BytesOf(opening)}));

  std::vector<std::byte> buffer(
      std::min<size_t>(plan.data_bytes, kWriteBytes + kPieceScalars * sizeof(double)));
  size_t filled = 0;
  const auto flush = [&] {
    return file->Append(std::array{Bytes(buffer.data(), std::exchange(filled, 0))});
  };
  for (size_t order = 0; order < plan.positions.size(); ++order) {
    const size_t i = plan.positions[order];
    const Dtype stored = ScalarDtype(layout.StoredDtype(i));
    const Dtype written = ScalarDtype(plan.tensors[order].dtype);
    const std::byte* data = from.version.DataOf(from.track.value_or(0), i);
    const int64_t scalars = ScalarsOf(layout, i);
    uint64_t& checksum = sum.tensors.emplace_back();
    for (int64_t first = 0; first < scalars; first += kPieceScalars) {
      const Conversion piece{data + first * DtypeSize(stored), stored, buffer.data() + filled,
                             written, std::min(kPieceScalars, scalars - first)};
      EMA_RETURN_IF_ERROR(host.CopyOut({&piece, 1}).status());
      const int64_t bytes = piece.elements * DtypeSize(written);
      checksum += PieceChecksum(piece.to, bytes, first / kPieceScalars);
      filled += bytes;
      if (filled >= kWriteBytes) EMA_RETURN_IF_ERROR(flush());
    }
  }
  if (filled > 0) EMA_RETURN_IF_ERROR(flush());
  EMA_RETURN_IF_ERROR(file->Sync());
  sum.checksum = std::accumulate(sum.tensors.begin(), sum.tensors.end(), uint64_t{0});
  return sum;
}

std::vector<uint64_t> ChecksumsOfConstants(const Version& version) {
  const Layout& layout = *version.layout;
  const FilePlan plan = ArchivePlan(layout, /*of_track=*/false, layout.shadow, {});
  std::vector<uint64_t> checksums;
  for (const size_t i : plan.positions) {
    const int64_t step = kPieceScalars * DtypeSize(ScalarDtype(layout.StoredDtype(i)));
    const int64_t bytes = layout.StoredBytes(i);
    uint64_t& checksum = checksums.emplace_back();
    for (int64_t first = 0; first < bytes; first += step) {
      checksum +=
          PieceChecksum(version.DataOf(0, i) + first, std::min(step, bytes - first), first / step);
    }
  }
  return checksums;
}

}  // namespace ema
