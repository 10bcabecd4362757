// The RPCs that carry no weights, and need only a few lines each.

#include <utility>

#include "common/base/text.h"
#include "common/protocol/wire/wire.h"
#include "server/log/log.h"
#include "server/rpc/handlers/handlers.h"

namespace ema {
namespace {

// A finished run that is in use for longer is shelved in the background.
constexpr double kShelveSeconds = 0.1;

}  // namespace

absl::Status HandleAttach(CallContext& call, Reader<v1::AttachRequest> read,
                          Writer<v1::AttachResponse> write, std::function<void()> hang_up) {
  v1::AttachResponse response;
  response.set_connection_id(call.connections.Open(Fd(), std::move(hang_up))->id());
  absl::Status status;
  v1::AttachRequest request;
  for (bool open = write(response); open && read(request);) {
    if (request.hold().empty()) continue;
    status = call.connections.Hold(response.connection_id(), request.hold());
    response.set_held(request.hold());
    open = status.ok() && write(response);
  }
  call.connections.Close(response.connection_id());
  return status;
}

absl::Status HandleFinish(CallContext& call, const v1::FinishRequest& request,
                          v1::FinishResponse& response) {
  EMA_RETURN_IF_ERROR(call.IsAbout(request.name()));
  EMA_ASSIGN_OR_RETURN(std::shared_ptr<Model> model, call.registry.Find(call.model));
  EMA_RETURN_IF_ERROR(model->run().Finish(request.tracker_id(), request.failed(),
                                          {request.trainer_wait_seconds(), StallSeconds(request)}));
  call.registry.RequestTending();
  const RunMark mark = std::exchange(model, nullptr)->run().Mark();
  Log(LogLevel::kInfo, request.failed() ? "failed" : "finished",
      {{"model", call.model}, {"step", mark.step}});
  call.registry.DeleteSpent();
  // The job may end now, and take the daemon with it.
  if (call.checkpointer.enabled() && !mark.transient) {
    response.set_checkpoint_error(Printable(call.checkpointer.Save(call.model).status().message()));
    call.shelf().Shelve(call.model, kShelveSeconds);
    response.set_disk_warning(call.checkpointer.DiskWarning(/*afresh=*/true));
  }
  return absl::OkStatus();
}

absl::Status HandleList(CallContext& call, v1::ListResponse& response) {
  EMA_RETURN_IF_ERROR(call.IsAbout(""));
  for (const auto& entry : call.registry.All()) response.add_names(entry.first);
  return absl::OkStatus();
}

absl::Status HandleStats(CallContext& call, const v1::StatsRequest& request,
                         v1::StatsResponse& response) {
  EMA_RETURN_IF_ERROR(call.IsAbout(request.name()));
  Models models;
  if (call.model.empty() || request.with_shards()) {
    models = call.model.empty() ? call.registry.All() : call.registry.Family(call.model);
  } else {
    EMA_ASSIGN_OR_RETURN(models[call.model], call.registry.Find(call.model));
  }
  for (const auto& entry : models)
    *response.add_models() = ToWire(call.checkpointer.StatsOf(*entry.second));
  return absl::OkStatus();
}

absl::Status HandleDelete(CallContext& call, const v1::DeleteRequest& request,
                          v1::DeleteResponse& /*response*/) {
  EMA_RETURN_IF_ERROR(call.IsAbout(request.name()));
  EMA_RETURN_IF_ERROR(call.checkpointer.Delete(call.model, request.checkpoints()));
  Log(LogLevel::kInfo, "deleted",
      {{"model", call.model}, {"checkpoints", request.checkpoints() ? "removed" : "kept"}});
  return absl::OkStatus();
}

absl::Status HandleCheckpoint(CallContext& call, const v1::CheckpointRequest& request,
                              v1::CheckpointResponse& response) {
  EMA_RETURN_IF_ERROR(call.IsAbout(request.name()));
  std::vector<Durable> saved;
  if (request.reservation_id() != 0) {
    EMA_ASSIGN_OR_RETURN(const auto reserved,
                         call.connections.FindReservation(request.reservation_id()));
    EMA_ASSIGN_OR_RETURN(const auto run, reserved->pinned());
    if (!run) return StepError("step ", reserved->step(), " has not come yet");
    if (run->synthesized) return InvalidError("a synthesised average is no step of a run");
    EMA_ASSIGN_OR_RETURN(saved.emplace_back(),
                         call.checkpointer.Save(run->registration.name, run.get()));
  } else if (call.model.empty()) {
    EMA_ASSIGN_OR_RETURN(saved, call.checkpointer.SaveAll(call.registry.All()));
  } else {
    EMA_ASSIGN_OR_RETURN(saved.emplace_back(), call.checkpointer.Save(call.model));
  }
  for (const auto& [name, step, bytes] : saved) {
    v1::CheckpointResponse::Durable& model = *response.add_models();
    model.set_name(name);
    model.set_step(step);
    model.set_bytes(bytes);
  }
  return absl::OkStatus();
}

}  // namespace ema
