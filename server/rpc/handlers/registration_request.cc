#include "server/rpc/handlers/registration_request.h"

#include <algorithm>
#include <utility>

#include "common/protocol/wire/wire.h"

namespace ema {
namespace {

static_assert(static_cast<int>(IfExists::kReplaceEnded) == v1::IfExists_MAX);

// As in `it has 65 tracks; the limit is 64`.
absl::Status CheckWithin(const Limit& limit, const char* subject, int64_t count, const char* unit) {
  if (count <= limit.value) return absl::OkStatus();
  return InvalidError(subject, " has ", count, " ", unit, limit.Text());
}

absl::Status CheckLimits(const v1::RegisterHeader& header, const Limits& limits) {
  EMA_RETURN_IF_ERROR(
      CheckWithin(limits.name_bytes, "its name", std::ssize(header.name()), "bytes"));
  EMA_RETURN_IF_ERROR(CheckWithin(limits.tracks, "it", header.tracks_size(), "tracks"));
  for (const v1::TrackSpec& track : header.tracks()) {
    EMA_RETURN_IF_ERROR(
        CheckWithin(limits.name_bytes, "a track's name", std::ssize(track.name()), "bytes"));
  }
  return CheckWithin(limits.tensors, "it", header.tensor_count(), "tensors");
}

absl::Status CheckLimits(const v1::TensorSpec& tensor, const Limits& limits) {
  size_t longest = std::max(tensor.name().size(), tensor.opaque_name().size());
  for (const std::string& alias : tensor.aliases()) longest = std::max(longest, alias.size());
  EMA_RETURN_IF_ERROR(
      CheckWithin(limits.tensor_name_bytes, "its name", static_cast<int64_t>(longest), "bytes"));
  return CheckWithin(limits.rank, "it",
                     std::max(tensor.shape_size(), tensor.part().whole_shape_size()), "dimensions");
}

}  // namespace

absl::StatusOr<Registration> RegistrationOf(const v1::RegisterHeader& header,
                                            const Limits& limits) {
  EMA_RETURN_IF_ERROR(CheckLimits(header, limits));
  Registration registration{.name = header.name(),
                            .device = header.shadow_device(),
                            .connection_id = header.connection_id(),
                            .transient = header.transient(),
                            .run_id = header.run_id(),
                            .in_place = header.in_place(),
                            .shares_memory = header.send_version()};
  for (const v1::TrackSpec& message : header.tracks()) {
    EMA_ASSIGN_OR_RETURN(TrackSpec track, FromWire(message));
    registration.tracks.push_back(std::move(track));
  }
  if (header.shadow_dtype() != v1::DTYPE_UNSPECIFIED) {
    EMA_ASSIGN_OR_RETURN(registration.shadow, FromWire(header.shadow_dtype()));
  }
  if (!v1::IfExists_IsValid(header.if_exists())) {
    return InvalidError("if_exists ", header.if_exists(), " is unknown");
  }
  if (header.if_exists() != v1::IF_EXISTS_UNSPECIFIED) {
    registration.if_exists = static_cast<IfExists>(header.if_exists());
  }
  if (header.has_recovery()) {
    const v1::Recovery& run = header.recovery();
    registration.recovery = {run.run_id(), run.tracker_id(), run.since()};
    for (const auto& track : run.unfinished().tracks())
      registration.unfinished.insert(track.track());
  }
  if (header.has_state()) {
    const v1::SavedState& state = header.state();
    SavedProgress saved{state.step(), state.samples(), {}, state.tracker_id(), state.imported()};
    for (const v1::TrackProgress& track : state.tracks()) saved.tracks.push_back(FromWire(track));
    EMA_ASSIGN_OR_RETURN(saved.lineage, Lineage::Parse(state.lineage()));
    registration.saved = std::move(saved);
  }
  return registration;
}

absl::StatusOr<Manifest> ReadTensorSpecs(const Registry& registry, Reader<v1::RegisterRequest> read,
                                         int64_t count) {
  if (count < 1) return InvalidError("tensor_count must be 1 or more, not ", count);
  const Limits& limits = registry.limits();
  const Limit memory{"--max-memory", registry.devices().budget().limit()};
  int64_t names = 0;
  int64_t bytes = 0;
  Manifest manifest;
  v1::RegisterRequest message;
  while (std::ssize(manifest) < count && read(message) && message.has_manifest()) {
    for (const v1::TensorSpec& spec : message.manifest().tensors()) {
      if (const absl::Status within = CheckLimits(spec, limits); !within.ok()) {
        return WithContext(within, TensorText(spec.name()));
      }
      names += 1 + spec.aliases_size();
      bytes += static_cast<int64_t>(spec.ByteSizeLong());
      EMA_RETURN_IF_ERROR(CheckWithin(limits.tensors, "it", names, "or more tensors and aliases"));
      EMA_RETURN_IF_ERROR(CheckWithin(memory, "its manifest", bytes, "or more bytes"));
      EMA_ASSIGN_OR_RETURN(TensorSpec tensor, FromWire(spec));
      manifest.push_back(std::move(tensor));
    }
  }
  if (std::ssize(manifest) != count) {
    return InvalidError("the manifest has ", manifest.size(), " tensors, but tensor_count is ",
                        count);
  }
  return manifest;
}

}  // namespace ema
