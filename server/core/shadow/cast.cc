#include "server/core/shadow/cast.h"

#include <vector>

#include "common/base/status.h"
#include "common/protocol/chunks.h"

namespace ema {
namespace {

// A thread's share of work.
constexpr int64_t kChunkElements = int64_t{1} << 18;

Conversion ConversionOf(const Version& version, const CastTarget& target) {
  const TensorSpec& tensor = version.layout->manifest[target.tensor];
  const std::byte* from = version.DataOf(target.track, target.tensor);
  const Dtype stored = version.layout->StoredDtype(target.tensor);
  if (stored == target.dtype) {
    return {from, Dtype::kUInt8, target.to, Dtype::kUInt8,
            version.layout->StoredBytes(target.tensor)};
  }
  return {from, ScalarDtype(stored), target.to, ScalarDtype(target.dtype),
          Scalars(stored, tensor.elements())};
}

absl::Status Convert(Device& device, std::span<const Conversion> conversions) {
  EMA_ASSIGN_OR_RETURN(const std::optional<size_t> overflow, device.CopyOut(conversions));
  return overflow ? InvalidError("a value overflows") : absl::OkStatus();
}

absl::Status ConvertOnHost(HostDevice& host, const std::vector<Conversion>& conversions) {
  Chunks chunks(kChunkElements);
  for (size_t i = 0; i < conversions.size(); ++i) chunks.Add(i, conversions[i].elements);
  std::vector<absl::Status> outcomes(chunks.size());
  host.pool().ParallelFor(chunks.size(), [&](size_t chunk) {
    std::vector<Conversion> parts;
    for (const Slice& slice : chunks[chunk]) {
      Conversion& part = parts.emplace_back(conversions[slice.tensor]);
      part.from += slice.first * DtypeSize(part.from_dtype);
      part.to += slice.first * DtypeSize(part.to_dtype);
      part.elements = slice.count;
    }
    outcomes[chunk] = Convert(host, parts);
  });
  for (const absl::Status& outcome : outcomes) EMA_RETURN_IF_ERROR(outcome);
  return absl::OkStatus();
}

}  // namespace

absl::Status MakeCasts(const Placement& placement, const Version& version,
                       std::span<const CastTarget> targets) {
  std::vector<Conversion> conversions;
  conversions.reserve(targets.size());
  for (const CastTarget& target : targets) {
    const TensorSpec& tensor = version.layout->manifest[target.tensor];
    if (!IsPushed(tensor.rule)) return InvalidError(TensorText(tensor.name), " is stored once");
    if (tensor.elements() > 0) conversions.push_back(ConversionOf(version, target));
  }
  return placement.gpu != nullptr ? Convert(*placement.gpu, conversions)
                                  : ConvertOnHost(*placement.host, conversions);
}

}  // namespace ema
