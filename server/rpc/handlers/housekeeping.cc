// The RPCs about the daemon and its disk as a whole.

#include <set>

#include "absl/strings/str_join.h"
#include "common/base/text.h"
#include "common/protocol/wire/wire.h"
#include "common/tensor/shards.h"
#include "server/log/log.h"
#include "server/rpc/handlers/handlers.h"

namespace ema {
namespace {

constexpr size_t kMostNames = 5;

std::string NamesText(const std::set<std::string>& names) {
  std::vector<std::string> some;
  for (const std::string& name : names) {
    if (some.size() < kMostNames) some.push_back(Quoted(name));
  }
  const size_t more = names.size() - some.size();
  return absl::StrJoin(some, ", ") + (more > 0 ? absl::StrCat(" and ", more, " more") : "");
}

absl::Status PrepareToStop(CallContext& call) {
  std::set<std::string> training;
  std::set<std::string> resident;
  for (const auto& [name, model] : call.registry.Resident()) {
    (model->run().is_training() ? training : resident).insert(ShardName::Parse(name).model);
  }
  if (!training.empty()) return MismatchError("a trainer is running ", NamesText(training));
  if (call.checkpointer.enabled()) {
    const absl::Status saved = call.checkpointer.SaveAll(call.registry.Resident()).status();
    return saved.ok() ? saved : MismatchError("a checkpoint has failed: ", saved.message());
  }
  if (resident.empty()) return absl::OkStatus();
  return MismatchError("it writes no checkpoints, and would lose ", NamesText(resident));
}

}  // namespace

absl::Status HandleListStored(CallContext& call, const v1::ListStoredRequest& request,
                              v1::ListStoredResponse& response) {
  EMA_RETURN_IF_ERROR(call.IsAbout(request.name()));
  EMA_ASSIGN_OR_RETURN(const std::vector<StoredRun> runs, call.shelf().List(call.model));
  for (const StoredRun& run : runs) *response.add_runs() = ToWire(run);
  return absl::OkStatus();
}

absl::Status HandlePrune(CallContext& call, const v1::PruneRequest& request) {
  EMA_RETURN_IF_ERROR(call.IsAbout(request.name()));
  EMA_RETURN_IF_ERROR(call.shelf().Prune(call.model, request.run_id()));
  Log(LogLevel::kInfo, "pruned", {{"model", call.model}, {"run_id", request.run_id()}});
  return absl::OkStatus();
}

absl::Status HandleDescribe(CallContext& call, const DaemonHooks& daemon,
                            const v1::DescribeRequest& request, v1::DescribeResponse& response) {
  response.mutable_variables()->Add(daemon.variables.begin(), daemon.variables.end());
  const DaemonHooks::Variables given(request.variables().begin(), request.variables().end());
  for (const auto& [variable, warning] : daemon.ignored(given, request.working_folder())) {
    (*response.mutable_ignored())[variable] = Printable(warning);
  }
  response.set_disk_warning(call.checkpointer.DiskWarning(request.look_at_disk()));
  if (request.look_at_disk() && response.disk_warning().empty()) {
    response.set_disk_warning(Printable(call.checkpointer.CheckNothingUnused().message()));
  }
  return absl::OkStatus();
}

absl::Status HandleStop(CallContext& call, const DaemonHooks& daemon,
                        const v1::StopRequest& request) {
  if (!request.force()) {
    EMA_RETURN_IF_ERROR(WithAdvice(WithContext(PrepareToStop(call), "the daemon does not stop"),
                                   "pass --force to stop it all the same"));
  }
  daemon.stop();
  return absl::OkStatus();
}

}  // namespace ema
