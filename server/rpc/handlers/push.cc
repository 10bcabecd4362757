// The Push RPC.

#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "common/protocol/wire/wire.h"
#include "server/core/intake/streamed_weights.h"
#include "server/log/log.h"
#include "server/rpc/connections/fd_server.h"
#include "server/rpc/handlers/delta_weights.h"
#include "server/rpc/handlers/handlers.h"
#include "server/rpc/handlers/shared_weights.h"

namespace ema {
namespace {

static_assert(static_cast<int>(PushOutcome::kNeedsWeights) == v1::PushOutcome_MAX);

absl::StatusOr<PushSpec> FromHeader(const v1::PushHeader& header, const Limits& limits) {
  PushSpec push{.tracker_id = header.tracker_id(),
                .step = header.step(),
                .samples = header.samples(),
                .decays = {header.decays().begin(), header.decays().end()},
                .trainer_wait_seconds = header.trainer_wait_seconds(),
                .trainer_stall_seconds = StallSeconds(header),
                .previous_step = header.previous_step(),
                .max_gap = limits.step_gap,
                .delivery = {.lent = header.lent()}};
  for (const v1::RuleChange& change : header.rule_changes()) {
    EMA_ASSIGN_OR_RETURN(const Rule rule, FromWire(change.rule()));
    push.rule_changes.emplace_back(change.tensor(), rule);
  }
  return push;
}

// Reads the rest of a push's stream, and counts its bytes.
auto Counting(Reader<v1::PushRequest> read, Delivery& delivery) {
  return [read, &delivery](v1::PushRequest& message) {
    if (!read(message)) return false;
    delivery.bytes += static_cast<int64_t>(message.ByteSizeLong());
    return true;
  };
}

absl::StatusOr<PushResult> PushStreamed(CallContext& call, Model& model, PushSpec& push,
                                        Update& update, Reader<v1::PushRequest> read) {
  EMA_ASSIGN_OR_RETURN(StreamedWeights weights, StreamedWeights::For(update));
  EMA_RETURN_IF_ERROR(ReadData<v1::PushRequest>(Counting(read, push.delivery), weights));
  EMA_ASSIGN_OR_RETURN(const std::span<const WeightsPart> rest, weights.Finish());
  if (call.cancelled()) return absl::CancelledError("the push was cancelled");
  return model.FinishPush(push, update, rest);
}

absl::StatusOr<PushResult> PushDelta(Model& model, PushSpec& push, Update& update,
                                     const v1::PushHeader& header, Reader<v1::PushRequest> read) {
  push.delivery.transport = "delta";
  Model::DeltaBaseInUse delta_base(model);
  EMA_ASSIGN_OR_RETURN(const bool whole,
                       ReceiveDelta(update.placement(), *update.base(), update.next().layout,
                                    header, Counting(read, push.delivery), delta_base.get()));
  if (!whole) return PushResult{PushOutcome::kNeedsWeights};
  return model.FinishPush(push, update, delta_base.get()->Parts());
}

absl::StatusOr<PushResult> PushShared(CallContext& call, Model& model, PushSpec& push,
                                      Update& update, const v1::SharedWeights& shared) {
  EMA_ASSIGN_OR_RETURN(const std::shared_ptr<Connection> connection,
                       call.connections.FindLocal(shared.connection_id()));
  EMA_ASSIGN_OR_RETURN(const SharedWeights weights,
                       ResolveSharedWeights(shared, update, *connection));
  push.delivery.transport = weights.any_on_gpu ? "cuda-ipc" : "shm";
  if (weights.commit_word == nullptr) return model.FinishPush(push, update, weights.parts);

  Borrow borrow(weights.commit_word, shared.commit().ticket(),
                [&] { return call.cancelled() || !call.connections.IsOpen(connection->id()); });
  push.delivery.lent |= borrow.arrived_lent();
  return model.FinishPush(push, update, weights.parts, std::move(borrow), [&] {
    if (!shared.send_version()) return;
    SendVersion(*connection, shared.commit().ticket(), update.next(),
                /*with_rules=*/update.next().layout != update.base()->layout);
  });
}

// `before` is the step that was answered last.
void Answer(CallContext& call, const std::shared_ptr<Model>& model, int64_t before,
            PushOutcome outcome, v1::PushResponse& response) {
  response.set_outcome(static_cast<v1::PushOutcome>(outcome));
  // Now, since the trainer's next push may follow the answer at once.
  if (model->pins().PinReserved()) call.registry.RequestTending();
  call.checkpointer.AfterPush(call.model, model, before);
  if (const auto step = call.checkpointer.DurableStep(call.model, *model))
    response.set_durable_step(*step);
}

void LogPush(const std::string& model, int64_t step, const PushResult& result, double seconds) {
  if (result.disturbed) Log(LogLevel::kWarning, "disturbed", {{"model", model}, {"step", step}});
  const std::string& outcome = v1::PushOutcome_Name(static_cast<v1::PushOutcome>(result.outcome));
  Log(result.outcome == PushOutcome::kRevoked ? LogLevel::kWarning : LogLevel::kDebug, "push",
      {{"model", model},
       {"step", step},
       {"outcome", absl::AsciiStrToLower(absl::StripPrefix(outcome, "PUSH_OUTCOME_"))},
       {"seconds", seconds}});
  for (const std::string& warning : result.warnings) {
    Log(LogLevel::kWarning, "push_warning", {{"model", model}, {"warning", warning}});
  }
}

}  // namespace

absl::Status HandlePush(CallContext& call, Reader<v1::PushRequest> read,
                        v1::PushResponse& response) {
  v1::PushRequest first;
  if (!read(first) || !first.has_header()) return InvalidError("the first message is no header");
  const v1::PushHeader& header = first.header();
  call.model = header.name();
  EMA_ASSIGN_OR_RETURN(const std::shared_ptr<Model> model, call.registry.Find(header.name()));
  EMA_ASSIGN_OR_RETURN(PushSpec push, FromHeader(header, call.registry.limits()));
  const int64_t before = model->run().Mark().last_step;
  EMA_ASSIGN_OR_RETURN(auto begun, model->run().BeginPush(push));
  if (const auto* outcome = std::get_if<PushOutcome>(&begun)) {
    Answer(call, model, before, *outcome, response);
    if (*outcome != PushOutcome::kNotDue || !header.has_delta()) return absl::OkStatus();
    // The next delta builds on this one. If that fails, it is the next that asks for the weights.
    const std::shared_ptr<const Version> version = model->shadow().version();
    return ReceiveDelta(model->shadow().placement(), *version, version->layout, header, read,
                        Model::DeltaBaseInUse(*model).get())
        .status();
  }

  auto& update = std::get<Update>(begun);
  EMA_ASSIGN_OR_RETURN(const PushResult result,
                       header.has_shared() ? PushShared(call, *model, push, update, header.shared())
                       : header.has_delta() ? PushDelta(*model, push, update, header, read)
                                            : PushStreamed(call, *model, push, update, read));
  Answer(call, model, before, result.outcome, response);
  LogPush(call.model, push.step, result, update.seconds());
  if (Archiver* archiver = call.checkpointer.archiver()) {
    for (const std::string& warning : archiver->AfterPush(call.model, *model)) {
      response.add_warnings(warning);
    }
  }
  response.mutable_warnings()->Add(result.warnings.begin(), result.warnings.end());
  return absl::OkStatus();
}

}  // namespace ema
