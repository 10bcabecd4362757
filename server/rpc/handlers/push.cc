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

// The trainer's verdict wakes the handler at once. Only its death has to be looked for.
constexpr std::chrono::milliseconds kVerdictPoll(100);

static_assert(static_cast<int>(PushOutcome::kNeedsWeights) == v1::PushOutcome_MAX);

absl::StatusOr<PushSpec> FromHeader(const v1::PushHeader& header, const Limits& limits) {
  PushSpec push{.tracker_id = header.tracker_id(),
                .step = header.step(),
                .samples = header.samples(),
                .decays = {header.decays().begin(), header.decays().end()},
                .trainer_wait_seconds = header.trainer_wait_seconds(),
                .trainer_stall_seconds = StallSeconds(header),
                .previous_step = header.previous_step(),
                .max_gap = limits.step_gap};
  for (const v1::RuleChange& change : header.rule_changes()) {
    EMA_ASSIGN_OR_RETURN(const Rule rule, FromWire(change.rule()));
    push.rule_changes.emplace_back(change.tensor(), rule);
  }
  return push;
}

// For weights that nobody can take back.
absl::StatusOr<PushResult> ApplyAtOnce(Model& model, Update& update,
                                       std::span<const WeightsPart> parts, Delivery delivery) {
  const auto commit = [] { return true; };
  if (update.placement().in_place()) return model.ApplyInPlace(update, parts, delivery, commit);
  EMA_RETURN_IF_ERROR(update.Apply(parts));
  return model.FinishPush(update, delivery, commit);
}

absl::StatusOr<PushResult> PushStreamed(CallContext& call, Model& model, Update& update,
                                        const v1::PushHeader& header,
                                        Reader<v1::PushRequest> read) {
  Delivery delivery{header.has_delta() ? "delta" : "stream", header.lent()};
  const auto count = [&](v1::PushRequest& message) {
    if (!read(message)) return false;
    delivery.bytes += static_cast<int64_t>(message.ByteSizeLong());
    return true;
  };
  if (header.has_delta()) {
    DeltaWeights weights(model);
    EMA_ASSIGN_OR_RETURN(const bool whole,
                         weights.Receive(*update.base(), update.next().layout, header, count));
    if (!whole) return PushResult{PushOutcome::kNeedsWeights};
    return ApplyAtOnce(model, update, weights.Parts(), delivery);
  }
  EMA_ASSIGN_OR_RETURN(StreamedWeights weights, StreamedWeights::For(update));
  EMA_RETURN_IF_ERROR(ReadData<v1::PushRequest>(count, weights));
  EMA_ASSIGN_OR_RETURN(const std::span<const WeightsPart> rest, weights.Finish());
  if (call.cancelled()) return absl::CancelledError("the push was cancelled");
  return ApplyAtOnce(model, update, rest, delivery);
}

// Tells the trainer that its loan has been read, and waits for what it says to that.
void EndLoan(CallContext& call, const CommitWord& word, const Update& update,
             uint64_t connection_id) {
  if (!word.Advance(PushState::kLent, PushState::kRead) || update.non_finite()) return;
  while (word.state() == PushState::kRead && !call.cancelled() &&
         call.connections.IsOpen(connection_id)) {
    word.WaitWhile(PushState::kRead, kVerdictPoll);
  }
}

// The verdict on a loan comes after the update, and can only be recorded.
absl::StatusOr<PushResult> PushInPlace(CallContext& call, Model& model, Update& update,
                                       const SharedWeights& weights, Delivery delivery,
                                       uint64_t connection_id) {
  const CommitWord& word = *weights.commit;
  const auto commit = [&] {
    return word.state() == PushState::kLent ||
           word.Advance(PushState::kConfirmed, PushState::kCommitted);
  };
  EMA_ASSIGN_OR_RETURN(PushResult result, model.ApplyInPlace(update, weights.parts, delivery,
                                                             commit, [&] { word.NoteProgress(); }));
  if (word.state() == PushState::kCommitted) return result;
  EndLoan(call, word, update, connection_id);
  const bool revoked = !word.Advance(PushState::kConfirmed, PushState::kCommitted) &&
                       word.state() == PushState::kRevoked;
  if (revoked && result.outcome == PushOutcome::kApplied) {
    model.NoteDisturbed();
    Log(LogLevel::kWarning, "disturbed", {{"model", call.model}, {"step", update.push().step}});
  }
  return result;
}

absl::StatusOr<PushResult> PushShared(CallContext& call, Model& model, Update& update,
                                      const v1::PushHeader& header) {
  const uint64_t connection_id = header.shared().connection_id();
  EMA_ASSIGN_OR_RETURN(const std::shared_ptr<Connection> connection,
                       call.connections.FindLocal(connection_id));
  EMA_ASSIGN_OR_RETURN(const SharedWeights weights,
                       ResolveSharedWeights(header.shared(), update, *connection));
  Delivery delivery{weights.any_on_gpu ? "cuda-ipc" : "shm", header.lent()};
  if (!weights.commit) return ApplyAtOnce(model, update, weights.parts, delivery);

  const CommitWord& word = *weights.commit;
  const PushState first = word.state();
  delivery.lent |= first == PushState::kLent;
  if (update.placement().in_place()) {
    return PushInPlace(call, model, update, weights, delivery, connection_id);
  }
  if (first != PushState::kRevoked) {
    EMA_RETURN_IF_ERROR(update.Apply(weights.parts, [&] { word.NoteProgress(); }));
    // Before the loan ends, since the weights of this step are gone after that.
    if (header.shared().send_version() && !update.non_finite()) {
      SendVersion(*connection, header.shared().commit().ticket(), update.next(),
                  update.next().layout != update.base()->layout);
    }
  }
  EndLoan(call, word, update, connection_id);
  return model.FinishPush(update, delivery, [&] {
    return first != PushState::kRevoked &&
           word.Advance(PushState::kConfirmed, PushState::kCommitted);
  });
}

// Before the answer, since the trainer's next push may follow that at once.
void PinReserved(CallContext& call, Model& model) {
  if (model.PinReserved()) call.registry.RequestTending();
}

}  // namespace

absl::Status HandlePush(CallContext& call, Reader<v1::PushRequest> read,
                        v1::PushResponse& response) {
  v1::PushRequest first;
  if (!read(first) || !first.has_header()) return InvalidError("the first message is no header");
  const v1::PushHeader& header = first.header();
  call.model = header.name();
  EMA_ASSIGN_OR_RETURN(const std::shared_ptr<Model> model, call.registry.Find(header.name()));
  EMA_ASSIGN_OR_RETURN(const PushSpec push, FromHeader(header, call.registry.limits()));
  EMA_ASSIGN_OR_RETURN(auto begun, model->BeginPush(push));
  if (const auto* outcome = std::get_if<PushOutcome>(&begun)) {
    response.set_outcome(static_cast<v1::PushOutcome>(*outcome));
    PinReserved(call, *model);
    if (*outcome != PushOutcome::kNotDue || !header.has_delta()) return absl::OkStatus();
    // The next delta builds on this one. If that fails, it is the next that asks for the weights.
    const std::shared_ptr<const Version> version = model->version();
    return DeltaWeights(*model).Receive(*version, version->layout, header, read).status();
  }

  auto& update = std::get<Update>(begun);
  EMA_ASSIGN_OR_RETURN(const PushResult result,
                       header.has_shared() ? PushShared(call, *model, update, header)
                                           : PushStreamed(call, *model, update, header, read));
  response.set_outcome(static_cast<v1::PushOutcome>(result.outcome));
  PinReserved(call, *model);
  Log(result.outcome == PushOutcome::kRevoked ? LogLevel::kWarning : LogLevel::kDebug, "push",
      {{"model", call.model},
       {"step", push.step},
       {"outcome", absl::AsciiStrToLower(absl::StripPrefix(v1::PushOutcome_Name(response.outcome()),
                                                           "PUSH_OUTCOME_"))},
       {"seconds", update.seconds()}});
  if (call.archiver != nullptr) {
    for (const std::string& warning : call.archiver->AfterPush(call.model, *model)) {
      response.add_warnings(warning);
    }
  }
  for (const std::string& warning : result.warnings) {
    Log(LogLevel::kWarning, "push_warning", {{"model", call.model}, {"warning", warning}});
    response.add_warnings(warning);
  }
  return absl::OkStatus();
}

}  // namespace ema
