// The Reserve RPC.

#include <memory>
#include <set>

#include "common/protocol/wire/wire.h"
#include "server/rpc/handlers/handlers.h"

namespace ema {
namespace {

absl::Status Describe(const Reservation& reservation, const std::shared_ptr<Model>& model,
                      v1::ReserveResponse& response) {
  // In this order, so that a run is never seen to end without a step that it had pinned before.
  const std::optional<RunMark> now = model ? std::optional(model->run().Mark()) : std::nullopt;
  EMA_ASSIGN_OR_RETURN(const std::shared_ptr<const SavedRun> run, reservation.pinned());
  if (!run && !now) return absl::AbortedError("it was replaced or deleted");
  const RunMark& mark = run ? run->mark : *now;
  response.set_pinned(run != nullptr);
  response.set_answered_step(mark.last_step);
  response.set_run_id(mark.identity.run_id);
  response.set_state(ToWire(mark.state));
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<Reservation>> Reserve(CallContext& call, Model& model,
                                                     const v1::ReserveRequest& request) {
  absl::StatusOr<std::shared_ptr<Reservation>> reserved =
      model.pins().Reserve(request.has_step() ? std::optional(request.step()) : std::nullopt);
  if (!request.from_checkpoint() || !absl::IsOutOfRange(reserved.status())) return reserved;
  EMA_ASSIGN_OR_RETURN(const std::shared_ptr<const SavedRun> run,
                       call.shelf().Load(call.model, model, request.step()));
  return std::make_shared<Reservation>(call.registry.devices().host(), request.step(), run);
}

void DescribeCheckpoints(const CallContext& call, const RunMark& now,
                         v1::ReserveResponse& response) {
  const std::set<int64_t> steps = call.shelf().StepsOf(call.model, now.identity.run_id);
  response.mutable_checkpoint_steps()->Add(steps.begin(), steps.end());
  response.set_restored(call.shelf().IsAsRestored(call.model, now));
}

}  // namespace

absl::Status HandleReserve(CallContext& call, Reader<v1::ReserveRequest> read,
                           Writer<v1::ReserveResponse> write) {
  v1::ReserveRequest request;
  if (!read(request)) return InvalidError("there is no request");
  EMA_RETURN_IF_ERROR(call.IsAbout(request.name()));
  EMA_ASSIGN_OR_RETURN(const Claim stream, call.connections.AdmitStream());
  EMA_ASSIGN_OR_RETURN(const Claim held, call.connections.AdmitSnapshot());
  EMA_ASSIGN_OR_RETURN(std::shared_ptr<Model> found, call.shelf().Open(call.model));
  EMA_ASSIGN_OR_RETURN(const std::shared_ptr<Reservation> reservation,
                       Reserve(call, *found, request));
  call.registry.RequestTending();
  v1::ReserveResponse response;
  DescribeCheckpoints(call, found->run().Mark(), response);
  const std::weak_ptr<Model> model = found;
  // One that was opened from the shelf has no other owner, and other readers share it.
  if (!found->is_shelved()) found.reset();

  response.set_reservation_id(call.connections.AddReservation(reservation));
  do {
    EMA_RETURN_IF_ERROR(Describe(*reservation, model.lock(), response));
  } while (write(response) && read(request));
  return absl::OkStatus();
}

}  // namespace ema
