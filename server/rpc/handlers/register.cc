// The Register RPC.

#include <malloc.h>

#include <algorithm>
#include <set>
#include <utility>

#include "common/protocol/wire/wire.h"
#include "common/tensor/shards.h"
#include "server/log/log.h"
#include "server/rpc/connections/fd_server.h"
#include "server/rpc/handlers/handlers.h"
#include "server/rpc/handlers/shared_weights.h"

namespace ema {
namespace {

static_assert(static_cast<int>(IfExists::kReplace) == v1::IfExists_MAX);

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

absl::StatusOr<Registration> FromHeader(const v1::RegisterHeader& header) {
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

absl::StatusOr<Manifest> ReadManifest(const Registry& registry, Reader<v1::RegisterRequest> read,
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

// A trainer's own version of its run is newer than the checkpoint that was restored, and of the
// same size. Returns whether that has made way for it.
bool DropRestored(CallContext& call, const Registration& registration) {
  if (!registration.recovery) return false;
  {
    const absl::StatusOr<std::shared_ptr<Model>> model = call.registry.Find(call.model);
    if (!model.ok()) return false;
    const RunMark mark = (*model)->run().Mark();
    if (mark.identity.run_id != registration.recovery->run_id ||
        !call.checkpointer.IsAsRestored(call.model, mark) || (*model)->Stats().reader_bytes > 0) {
      return false;
    }
  }
  Log(LogLevel::kWarning, "deleted",
      {{"model", call.model}, {"reason", "its trainer's newer version needs the memory"}});
  return call.registry.Delete(call.model).ok();
}

absl::Status NameEarlierRun(CallContext& call, const absl::Status& no_room) {
  const absl::StatusOr<std::shared_ptr<Model>> earlier = call.registry.Find(call.model);
  if (!earlier.ok()) return no_room;
  return WithAdvice(
      no_room, absl::StrCat("the run that it replaces still holds ", (*earlier)->Stats().bytes_held,
                            " bytes, which `emactl delete` frees"));
}

absl::Status CompleteStep(CallContext& call, const v1::UnfinishedStep& step, Upload& upload) {
  if (step.tracks().empty()) return absl::OkStatus();
  EMA_ASSIGN_OR_RETURN(const std::shared_ptr<Connection> connection,
                       call.connections.FindLocal(step.weights().connection_id()));
  EMA_ASSIGN_OR_RETURN(const SharedWeights weights,
                       ResolveSharedWeights(step.weights(), upload.layout(), nullptr, *connection));
  for (const v1::UnfinishedStep::Track& track : step.tracks()) {
    EMA_ASSIGN_OR_RETURN(const std::shared_ptr<const Region> region,
                         connection->FindRegion(track.region_id()));
    if (region->gpu != nullptr) return InvalidError("an unfinished track is not on a GPU");
    EMA_RETURN_IF_ERROR(upload.Complete(
        track.track(), {region->memory.get(), static_cast<int64_t>(track.offset()), track.rate()},
        static_cast<int64_t>(region->size), weights.parts));
  }
  Log(LogLevel::kInfo, "step_completed", {{"model", call.model}});
  return absl::OkStatus();
}

absl::StatusOr<Registered> Register(CallContext& call, const Registration& registration,
                                    const v1::UnfinishedStep& unfinished,
                                    Reader<v1::RegisterRequest> read) {
  EMA_ASSIGN_OR_RETURN(auto admitted, call.registry.Admit(registration));
  if (auto* resumed = std::get_if<Registered>(&admitted)) return std::move(*resumed);
  const auto& placement = std::get<Placement>(admitted);
  const bool replaces = !call.registry.Family(ShardName::Parse(call.model).model).empty();
  absl::StatusOr<Upload> begun = Upload::Begin(placement, registration, replaces);
  if (absl::IsResourceExhausted(begun.status()) && DropRestored(call, registration)) {
    begun = Upload::Begin(placement, registration, replaces);
  }
  if (absl::IsResourceExhausted(begun.status()) && !registration.saved) {
    return NameEarlierRun(call, begun.status());
  }
  EMA_ASSIGN_OR_RETURN(Upload upload, std::move(begun));
  EMA_RETURN_IF_ERROR(ReadData(read, upload));
  EMA_RETURN_IF_ERROR(CompleteStep(call, unfinished, upload));
  EMA_ASSIGN_OR_RETURN(Version first, std::move(upload).Finish());
  if (call.cancelled()) return absl::CancelledError("the registration was cancelled");
  const std::shared_ptr<const Layout> layout = first.layout;
  EMA_ASSIGN_OR_RETURN(Registered registered,
                       call.registry.Install(registration, placement, std::move(first)));
  if (registration.imported()) return registered;  // It has no shadow yet.
  const int buffers = placement.buffers_per_track() * static_cast<int>(registration.tracks.size());
  Log(LogLevel::kInfo, "placement",
      {{"model", registration.name},
       {"device", registered.device},
       {"gpu_uuid", placement.gpu != nullptr ? registered.gpu_uuid : "none"},
       {"shadow_dtype", DtypeName(layout->shadow)},
       {"track_bytes", layout->track_bytes},
       {"device_bytes", buffers * layout->track_bytes},
       {"constant_bytes", layout->constant_bytes}});
  return registered;
}

absl::Status GoBack(CallContext& call, const Registration& registration, const v1::GoBack& back) {
  if (registration.if_exists != IfExists::kResume || registration.saved || registration.recovery) {
    return InvalidError("go_back is for a plain resume");
  }
  EMA_RETURN_IF_ERROR(ValidateRegistration(registration));
  EMA_ASSIGN_OR_RETURN(const std::shared_ptr<Model> model, call.registry.Find(call.model));
  // So that a resume which would be refused changes nothing.
  const Registration present = model->pins().Describe().registration;
  EMA_RETURN_IF_ERROR(CheckSameTracks(registration.tracks, present.tracks));
  EMA_RETURN_IF_ERROR(CheckSameTensors(registration.manifest, present.manifest));
  if (registration.shadow != present.shadow) {
    return MismatchError("the shadow is ", DtypeName(present.shadow));
  }
  return call.checkpointer.GoBack(call.model, back.tracker_id(), back.step());
}

void SendFirstVersion(CallContext& call, uint64_t connection_id, const Registered& registered) {
  const auto connection = call.connections.FindLocal(connection_id);
  const auto model = call.registry.Find(call.model);
  if (!connection.ok() || !model.ok() || !(*model)->shadow().placement().shares_versions()) return;
  const std::shared_ptr<const Version> version = (*model)->shadow().version();
  // Otherwise a later trainer is at work already, and this one will be refused.
  if ((*model)->run().Mark().identity.tracker_id == registered.tracker_id) {
    SendVersion(**connection, 0, *version, /*update=*/nullptr);
  }
}

const char* EventOf(const Registration& registration, const Registered& registered) {
  if (registration.recovery) return registration.saved ? "handed_back" : "rejoined";
  if (registered.resumed) return "resumed";
  return registration.imported() ? "imported" : "registered";
}

}  // namespace

absl::Status HandleRegister(CallContext& call, Reader<v1::RegisterRequest> read,
                            v1::RegisterResponse& response) {
  v1::RegisterRequest first;
  if (!read(first) || !first.has_header()) return InvalidError("the first message is no header");
  call.model = first.header().name();
  EMA_RETURN_IF_ERROR(CheckLimits(first.header(), call.registry.limits()));
  EMA_ASSIGN_OR_RETURN(Registration registration, FromHeader(first.header()));
  EMA_RETURN_IF_ERROR(call.registry.CheckCount(registration));
  if (call.checkpointer.archiver() == nullptr && ArchivedSchedule(registration.tracks) != nullptr) {
    return InvalidError("PostHoc needs a state folder; start the daemon without --no-checkpoints");
  }
  const uint64_t connection = registration.connection_id;
  if (connection != 0 && !call.connections.IsOpen(connection)) {
    return InvalidError("connection ", connection, " is not open");
  }
  call.connections.AdmitTrainer(connection);
  EMA_ASSIGN_OR_RETURN(registration.manifest,
                       ReadManifest(call.registry, read, first.header().tensor_count()));
  if (first.header().has_go_back()) {
    EMA_RETURN_IF_ERROR(GoBack(call, registration, first.header().go_back()));
  }
  EMA_ASSIGN_OR_RETURN(const Registered registered,
                       Register(call, registration, first.header().recovery().unfinished(), read));
  malloc_trim(0);  // The heap would keep the upload's messages, though pushes may never need it.
  // A trainer that died during the upload had no run yet when its connection closed.
  if (connection != 0 && !call.connections.IsOpen(connection)) call.connections.Close(connection);

  if (first.header().send_version()) SendFirstVersion(call, connection, registered);

  Log(LogLevel::kInfo, EventOf(registration, registered),
      {{"model", call.model},
       {"run_id", registered.run_id},
       {"step", registered.step},
       {"tensors", registration.manifest.size()},
       {"tracks", registration.tracks.size()}});
  response.set_run_id(registered.run_id);
  response.set_lineage(registered.lineage);
  response.set_tracker_id(registered.tracker_id);
  response.set_resumed(registered.resumed);
  response.set_step(registered.step);
  response.set_samples(registered.samples);
  response.set_since(registered.since);
  response.set_max_step_gap(call.registry.limits().step_gap.value);
  response.set_device(registered.device);
  response.set_gpu_uuid(registered.gpu_uuid);
  const std::set<int64_t> steps = call.checkpointer.StepsOf(call.model, registered.run_id);
  response.mutable_checkpoint_steps()->Add(steps.begin(), steps.end());
  for (const Rule rule : registered.rules) response.add_rules(ToWire(rule));
  response.mutable_warnings()->Add(registered.warnings.begin(), registered.warnings.end());
  const std::optional<std::string> unrestored = call.checkpointer.WarningFor(call.model);
  if (unrestored && !registered.resumed) response.add_warnings(*unrestored);
  return absl::OkStatus();
}

}  // namespace ema
