#include "server/core/shadow/placement.h"

#include <vector>

#include "common/base/status.h"

namespace ema {

absl::StatusOr<Placement> Placement::On(Devices& devices, const std::string& device, bool slides) {
  EMA_ASSIGN_OR_RETURN(GpuDevice* const gpu, devices.FindGpu(device));
  // A GPU's memory is too dear for spare buffers.
  const UpdateMode mode = gpu != nullptr ? UpdateMode::kInPlace : UpdateMode::kShared;
  return Placement{&devices.host(), gpu, mode, slides};
}

absl::StatusOr<Version> Placement::MoveIn(Version built, size_t tracks,
                                          std::optional<Version> recycled) const {
  if (gpu == nullptr) return built;
  if (!recycled) {
    EMA_RETURN_IF_ERROR(gpu->CheckRoom(static_cast<int64_t>(tracks) * built.layout->track_bytes));
    EMA_ASSIGN_OR_RETURN(recycled, AllocateVersion(*gpu, *built.layout, tracks, built.constants));
  }
  Version to{built.layout, recycled->pool, built.constants, recycled->tracks};
  for (size_t track = 0; track < tracks; ++track) {
    const TrackVersion& source = built.tracks[track < built.tracks.size() ? track : 0];
    to.tracks[track].progress = source.progress;
    EMA_RETURN_IF_ERROR(gpu->CopyIn(*to.tracks[track].buffer, source.data()));
  }
  return to;
}

absl::Status Placement::CopyOut(const Version& from, Version& to) const {
  std::vector<Conversion> copies;
  for (size_t track = 0; track < from.tracks.size(); ++track) {
    to.tracks[track].progress = from.tracks[track].progress;
    copies.push_back({from.tracks[track].data(), Dtype::kUInt8, to.tracks[track].data(),
                      Dtype::kUInt8, from.layout->track_bytes});
  }
  // A GPU that has failed refuses this, so a half-made update is never saved.
  return device().CopyOut(copies).status();
}

absl::Status Placement::PrepareSpares(const Version& version) const {
  if (buffers_per_track() == 1) return absl::OkStatus();
  version.pool->SetReserve(buffers_per_track() * static_cast<int>(version.tracks.size()));
  EMA_RETURN_IF_ERROR(version.pool->Replenish());
  version.pool->Tend();
  return absl::OkStatus();
}

}  // namespace ema
