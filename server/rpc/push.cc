// The Push RPC.

#include <utility>

#include "common/wire.h"
#include "server/core/streamed_weights.h"
#include "server/log.h"
#include "server/rpc/handlers.h"
#include "server/rpc/shared_weights.h"

namespace ema {
namespace {

// The trainer's verdict wakes the handler at once. Only its death has to be looked for.
constexpr std::chrono::milliseconds kVerdictPoll(100);

static_assert(static_cast<int>(PushOutcome::kRevoked) == v1::PushOutcome_MAX);

absl::StatusOr<PushSpec> FromHeader(const v1::PushHeader& header) {
  PushSpec push{.tracker_id = header.tracker_id(),
                .step = header.step(),
                .samples = header.samples(),
                .decays = {header.decays().begin(), header.decays().end()},
                .trainer_wait_seconds = header.trainer_wait_seconds()};
  for (const v1::RuleChange& change : header.rule_changes()) {
    EMA_ASSIGN_OR_RETURN(const Rule rule, FromWire(change.rule()));
    push.rule_changes.emplace_back(change.tensor(), rule);
  }
  return push;
}

absl::StatusOr<PushResult> PushStreamed(CallContext& call, Model& model, Update& update,
                                        Reader<v1::PushRequest> read) {
  StreamedWeights weights(update);
  EMA_RETURN_IF_ERROR(ReadData(read, weights));
  EMA_RETURN_IF_ERROR(weights.Finish());
  if (call.cancelled()) return absl::CancelledError("the push was cancelled");
  return model.FinishPush(update, {}, [] { return true; });
}

absl::StatusOr<PushResult> PushShared(CallContext& call, Model& model, Update& update,
                                      const v1::SharedWeights& message) {
  EMA_ASSIGN_OR_RETURN(const std::shared_ptr<Connection> connection,
                       call.connections.FindLocal(message.connection_id()));
  EMA_ASSIGN_OR_RETURN(const SharedWeights weights,
                       ResolveSharedWeights(message, update.layout(), *connection));
  if (!weights.commit) {
    update.Apply(weights.parts);
    return model.FinishPush(update, {.shared_memory = true}, [] { return true; });
  }

  const CommitWord& word = *weights.commit;
  const PushState first = word.state();
  if (first != PushState::kRevoked) update.Apply(weights.parts, [&] { word.NoteProgress(); });
  if (word.Advance(PushState::kLent, PushState::kRead) && !update.non_finite()) {
    while (word.state() == PushState::kRead && !call.cancelled() &&
           call.connections.IsOpen(connection->id())) {
      word.WaitWhile(PushState::kRead, kVerdictPoll);
    }
  }
  return model.FinishPush(update, {.shared_memory = true, .lent = first == PushState::kLent}, [&] {
    return first != PushState::kRevoked &&
           word.Advance(PushState::kConfirmed, PushState::kCommitted);
  });
}

}  // namespace

absl::Status HandlePush(CallContext& call, Reader<v1::PushRequest> read,
                        v1::PushResponse& response) {
  v1::PushRequest first;
  if (!read(first) || !first.has_header()) return InvalidError("the first message is no header");
  const v1::PushHeader& header = first.header();
  call.model = header.name();
  EMA_ASSIGN_OR_RETURN(const std::shared_ptr<Model> model, call.registry.Find(header.name()));
  EMA_ASSIGN_OR_RETURN(const PushSpec push, FromHeader(header));
  EMA_ASSIGN_OR_RETURN(auto begun, model->BeginPush(push));
  if (const auto* outcome = std::get_if<PushOutcome>(&begun)) {
    response.set_outcome(static_cast<v1::PushOutcome>(*outcome));
    return absl::OkStatus();
  }

  auto& update = std::get<Update>(begun);
  EMA_ASSIGN_OR_RETURN(const PushResult result,
                       header.has_shared() ? PushShared(call, *model, update, header.shared())
                                           : PushStreamed(call, *model, update, read));
  response.set_outcome(static_cast<v1::PushOutcome>(result.outcome));
  Log(result.outcome == PushOutcome::kRevoked ? LogLevel::kWarning : LogLevel::kDebug, "push",
      {{"model", call.model},
       {"step", push.step},
       {"outcome", v1::PushOutcome_Name(response.outcome())},
       {"seconds", update.seconds()}});
  for (const std::string& warning : result.warnings) {
    Log(LogLevel::kWarning, "push_warning", {{"model", call.model}, {"warning", warning}});
    response.add_warnings(warning);
  }
  return absl::OkStatus();
}

}  // namespace ema
