// The Push RPC.

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "common/base/text.h"
#include "common/protocol/wire/wire.h"
#include "server/core/intake/streamed_weights.h"
#include "server/log/log.h"
#include "server/rpc/connections/fd_server.h"
#include "server/rpc/handlers/delta_weights.h"
#include "server/rpc/handlers/handlers.h"
#include "server/rpc/handlers/kept_blocks.h"
#include "server/rpc/handlers/shared_weights.h"

namespace ema {
namespace {

static_assert(static_cast<int>(PushOutcome::kNeedsWeights) == v1::PushOutcome_MAX);

constexpr size_t kMostReasonBytes = 1024;

absl::StatusOr<PushSpec> FromHeader(const v1::PushHeader& header, const Limits& limits) {
  PushSpec push{
      .tracker_id = header.tracker_id(),
      .step = header.step(),
      .samples = header.samples(),
      .decays = {header.decays().begin(), header.decays().end()},
      .totals = {header.trainer_wait_seconds(), StallSeconds(header), header.busy()},
      .previous_step = header.previous_step(),
      .max_gap = limits.step_gap,
      .delivery = {.lent = header.lent(),
                   .lent_share = header.lent_share() > 0 ? std::min(header.lent_share(), 1.0) : 0,
                   .not_lent = Printable(header.not_lent().substr(0, kMostReasonBytes))},
      .is_whole = header.has_delta() || header.shared().confirmed()};
  push.is_skipped = header.is_skipped();
  for (const v1::SkippedPush& one : header.skipped()) {
    push.skipped.push_back({one.step(), one.samples(), {one.decays().begin(), one.decays().end()}});
  }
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

PushCall PushCallOf(const CallContext& call) {
  return {.is_cancelled = [&call] { return call.cancelled(); },
          .count_disk_operations = DiskOperations};
}

absl::StatusOr<PushResult> PushStreamed(CallContext& call, Model& model, PushSpec& push,
                                        Update& update, Reader<v1::PushRequest> read) {
  EMA_ASSIGN_OR_RETURN(StreamedWeights weights, StreamedWeights::For(update));
  EMA_RETURN_IF_ERROR(ReadData<v1::PushRequest>(Counting(read, push.delivery), weights));
  EMA_ASSIGN_OR_RETURN(const std::span<const WeightsPart> rest, weights.Finish());
  if (call.cancelled()) return absl::CancelledError("the push was cancelled");
  return model.FinishPush(push, update, rest, {}, PushCallOf(call));
}

absl::StatusOr<PushResult> PushDelta(CallContext& call, Model& model, PushSpec& push,
                                     Update& update, const v1::PushHeader& header,
                                     Reader<v1::PushRequest> read) {
  push.delivery.transport = "delta";
  Model::DeltaBaseInUse delta_base(model);
  EMA_ASSIGN_OR_RETURN(const bool whole,
                       ReceiveDelta(update.placement(), *update.base(), update.next().layout,
                                    header, Counting(read, push.delivery), delta_base.get()));
  if (!whole) return PushResult{PushOutcome::kNeedsWeights};
  return model.FinishPush(push, update, delta_base.get()->Parts(), {}, PushCallOf(call));
}

// Of the newest version, unless another trainer has the model by now.
bool CastNewest(Model& model, const PushSpec& push, std::span<const CastTarget> casts) {
  Shadow& shadow = model.shadow();
  const ShadowGate::Turn turn = shadow.TrainersTurn();
  return model.run().Mark().identity.tracker_id == push.tracker_id &&
         MakeCasts(shadow.placement(), *shadow.version(), casts).ok();
}

absl::StatusOr<PushResult> PushShared(CallContext& call, Model& model, PushSpec& push,
                                      Update& update, const v1::SharedWeights& shared,
                                      v1::PushResponse& response) {
  EMA_ASSIGN_OR_RETURN(const std::shared_ptr<Connection> connection,
                       call.connections.FindLocal(shared.connection_id()));
  EMA_ASSIGN_OR_RETURN(
      SharedWeights weights,
      ResolveSharedWeights(shared, update.layout(), update.placement().gpu, *connection));
  push.delivery.transport = weights.any_on_gpu ? "cuda-ipc" : "shm";
  PushCall push_call = PushCallOf(call);
  Borrow borrow = weights.commit_word == nullptr
                      ? Borrow()
                      : Borrow(weights.commit_word, shared.commit().ticket(), [&] {
                          return call.cancelled() || !call.connections.IsOpen(connection->id());
                        });
  push.delivery.lent |= borrow.arrived_lent();
  if (weights.commit_word != nullptr && shared.send_version()) {
    push_call.announce = [&] {
      SendVersion(*connection, shared.commit().ticket(), update.next(), &update);
    };
  }
  if (shared.casts().empty()) {
    return model.FinishPush(push, update, weights.parts, std::move(borrow), push_call);
  }

  const std::vector<TrackSpec> tracks = model.run().Save().registration.tracks;
  EMA_RETURN_IF_ERROR(
      WithContext(ResolveCasts(shared, update.layout(), tracks, *connection, weights), "a cast"));
  bool is_cast = false;
  push_call.before_verdict = [&] {
    is_cast = MakeCasts(update.placement(), update.next(), weights.casts).ok();
  };
  EMA_ASSIGN_OR_RETURN(PushResult result,
                       model.FinishPush(push, update, weights.parts, std::move(borrow), push_call));
  response.set_made_casts((is_cast && result.outcome == PushOutcome::kApplied) ||
                          CastNewest(model, push, weights.casts));
  return result;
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
  if (std::string full = call.checkpointer.DiskWarning(/*afresh=*/false);
      !full.empty() && !model->run().Mark().transient) {
    response.set_disk_warning(std::move(full));
  }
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
  EMA_RETURN_IF_ERROR(call.IsAbout(header.name()));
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
                       header.has_shared()
                           ? PushShared(call, *model, push, update, header.shared(), response)
                       : header.has_delta() ? PushDelta(call, *model, push, update, header, read)
                                            : PushStreamed(call, *model, push, update, read));
  Answer(call, model, before, result.outcome, response);
  // A buffer may have become surplus.
  if (update.slides() && update.next().pool->HasExtra()) call.registry.RequestTending();
  LogPush(call.model, push.step, result, update.seconds());
  if (Archiver* archiver = call.checkpointer.archiver()) {
    const v1::SharedWeights& shared = header.shared();
    const KeepBlock keep =
        shared.send_version() ? KeepOn(call, shared.connection_id(), *model) : nullptr;
    for (const std::string& warning : archiver->AfterPush(call.model, *model, keep)) {
      response.add_warnings(warning);
    }
  }
  response.mutable_warnings()->Add(result.warnings.begin(), result.warnings.end());
  return absl::OkStatus();
}

}  // namespace ema
