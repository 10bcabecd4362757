// The Watch RPC.

#include <optional>

#include "common/base/random_id.h"
#include "common/protocol/wire/wire.h"
#include "server/rpc/handlers/handlers.h"

namespace ema {
namespace {

// A change wakes the handler at once. Only a watcher that has gone has to be looked for.
constexpr std::chrono::milliseconds kCancelPoll(250);

absl::StatusOr<RunStatus> StatusOf(const Registry& registry, const v1::WatchRequest& request) {
  const absl::StatusOr<std::shared_ptr<Model>> model = registry.Find(request.name());
  return model.ok() ? (*model)->run().Status(request.track()) : RunStatus{};
}

}  // namespace

absl::Status HandleWatch(CallContext& call, const v1::WatchRequest& request,
                         Writer<v1::WatchResponse> write) {
  EMA_RETURN_IF_ERROR(call.IsAbout(request.name()));
  EMA_RETURN_IF_ERROR(ValidateName("model", request.name()));
  EMA_ASSIGN_OR_RETURN(const Claim admitted, call.connections.AdmitStream());
  static const uint64_t daemon_id = RandomId();
  std::optional<RunStatus> sent;
  bool was_sharded = false;
  while (!call.cancelled()) {
    const uint64_t seen = call.registry.changes();
    EMA_ASSIGN_OR_RETURN(const RunStatus now, StatusOf(call.registry, request));
    const bool sharded = now.run_id.empty() && !call.registry.Family(call.model).empty();
    if (!sent || sharded != was_sharded || now.run_id != sent->run_id || now.state != sent->state ||
        (now.step != sent->step && now.step >= request.min_step())) {
      v1::WatchResponse message;
      message.set_run_id(now.run_id);
      if (!now.run_id.empty()) message.set_state(ToWire(now.state));
      message.set_step(now.step);
      message.set_daemon_id(daemon_id);
      message.set_sharded(sharded);
      if (!write(message)) break;
      sent = now;
      was_sharded = sharded;
    }
    call.registry.WaitForChange(seen, kCancelPoll);
  }
  return absl::CancelledError("the watch was cancelled");
}

}  // namespace ema
