// The commands that show what is on the disk, remove it, and stop the daemon.

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "client/cli/commands.h"
#include "client/cli/display/table.h"
#include "client/cli/output.h"
#include "common/base/status.h"
#include "common/base/units.h"
#include "common/tensor/shards.h"

namespace ema::cli {
namespace {

using absl::StrCat;
using Runs = std::vector<StoredRun>;

const char* StandingName(Standing standing) {
  constexpr std::array kNames = {"current", "earlier", "deleted", "damaged", "unreadable"};
  return kNames.at(static_cast<size_t>(standing) - 1);
}

int64_t BytesOf(const Runs& runs) {
  int64_t bytes = 0;
  for (const StoredRun& run : runs) bytes += run.bytes;
  return bytes;
}

// As in "3 runs (1.5 MiB)".
std::string TotalText(const Runs& runs) {
  return StrCat(runs.size(), runs.size() == 1 ? " run (" : " runs (", BytesText(BytesOf(runs)),
                ")");
}

Json ToJson(const Runs& runs) {
  Json rows = Json::array();
  for (const StoredRun& run : runs) {
    rows.push_back({{"name", run.name},
                    {"run_id", run.run_id},
                    {"standing", StandingName(run.standing)},
                    {"state", run.run_id.empty() ? Json() : Json(RunStateName(run.state))},
                    {"step", run.step},
                    {"disk_bytes", run.bytes},
                    {"age_seconds", run.age_seconds},
                    {"kept", run.kept}});
  }
  return rows;
}

std::string RunsText(const Runs& runs) {
  std::vector<std::vector<std::string>> rows = {
      {"MODEL", "RUN", "STANDING", "STATE", "STEP", "DISK", "AGE"}};
  for (const StoredRun& run : runs) {
    const auto of_run = [&](const std::string& cell) { return run.run_id.empty() ? "-" : cell; };
    rows.push_back({run.name, of_run(run.run_id),
                    StrCat(StandingName(run.standing), run.kept ? ", kept" : ""),
                    of_run(RunStateName(run.state)), of_run(StrCat(run.step)), BytesText(run.bytes),
                    run.bytes > 0 ? TimeText(run.age_seconds) : "-"});
  }
  return Columns(rows);
}

// What `prune` does with the runs whose names match.
struct Plan {
  Runs going;
  std::map<std::string, Runs> staying;  // By the reason.
};

// A glob that is a model's very name stands for that alone, whatever brackets it has.
std::set<std::string> NamesFor(const std::string& glob, const Runs& runs) {
  if (std::ranges::count(runs, glob, &StoredRun::name) > 0) return {glob};
  std::set<std::string> names;
  for (const StoredRun& run : runs) {
    if (MatchesAny({glob}, run.name)) names.insert(run.name);
  }
  return names;
}

Plan PlanOf(const Runs& runs, const std::vector<std::string>& globs, const PruneOptions& options) {
  Plan plan;
  std::set<std::string> names;
  for (const std::string& glob : globs) {
    std::set<std::string> some = NamesFor(glob, runs);
    if (some.empty()) Warn({"no model matches " + Quoted(glob)});
    names.merge(some);
  }
  std::map<std::string, int64_t> newer;
  for (const StoredRun& run : runs) {
    if (!globs.empty() && !names.contains(run.name)) continue;
    const bool is_among_newest =
        run.standing <= Standing::kEarlier && newer[run.name] < options.keep;
    // One that is not on the disk yet must not stand in for one that is.
    if (run.bytes > 0) ++newer[run.name];
    const char* reason = run.live                                ? "live"
                         : run.standing == Standing::kUnreadable ? "this emad cannot read it"
                         : run.kept                              ? "marked with a `keep` file"
                         : is_among_newest                       ? "--keep"
                         : run.age_seconds < options.older_than  ? "--older-than"
                                                                 : nullptr;
    (reason != nullptr ? plan.staying[reason] : plan.going).push_back(run);
  }
  return plan;
}

// Whoever has named one state folder must not lose what is in another.
absl::Status CheckFolder(const Client& client) {
  EMA_ASSIGN_OR_RETURN(const auto ignored, client.IgnoredVariables());
  if (!ignored.contains("EMA_SIDECAR_STATE_DIR")) return absl::OkStatus();
  return MismatchError("nothing is removed, since the daemon has another state folder than ",
                       "$EMA_SIDECAR_STATE_DIR");
}

absl::Status DeleteOne(const Client& client, const Options& options, const std::string& name,
                       Json& rows, std::string& text) {
  const absl::StatusOr<ModelStats> model = client.Stats(name);
  if (absl::IsUnavailable(model.status())) return model.status();
  EMA_RETURN_IF_ERROR(client.Delete(name, options.checkpoints));
  if (model.ok() && !model->missing_ranks.empty()) {
    Warn({"not at these addresses, and so not deleted: " + RanksText(model->missing_ranks)});
  }
  const Runs left = client.Stored(name).value_or(Runs());
  rows.push_back({{"deleted", name}, {"disk_bytes", BytesOf(left)}});
  absl::StrAppend(&text, "deleted ", name);
  if (BytesOf(left) > 0) {
    absl::StrAppend(&text, "; the disk still has ", TotalText(left),
                    " of it, which `emactl prune` or --checkpoints removes");
  }
  absl::StrAppend(&text, "\n");
  return absl::OkStatus();
}

// Of several failures, the last is the command's, and the others are printed as they are overtaken.
void NoteFailure(const absl::Status& one, absl::Status& last) {
  if (one.ok()) return;
  if (!last.ok()) PrintError(last);
  last = one;
}

}  // namespace

absl::Status ListAll(const Client& client, const Options& options) {
  EMA_ASSIGN_OR_RETURN(const Runs runs, client.Stored());
  Print(options, ToJson(runs), StrCat(RunsText(runs), TotalText(runs), " in all\n"));
  WarnOfDisks(client);
  return absl::OkStatus();
}

absl::Status Delete(const Client& client, const Options& options) {
  EMA_RETURN_IF_ERROR(client.Reach());
  if (options.checkpoints) EMA_RETURN_IF_ERROR(CheckFolder(client));
  Json rows = Json::array();
  std::string text;
  absl::Status status;
  for (const std::string& name : options.names) {
    NoteFailure(DeleteOne(client, options, name, rows, text), status);
    if (absl::IsUnavailable(status)) break;
  }
  if (!rows.empty()) Print(options, options.names.size() == 1 ? rows.front() : rows, text);
  return status;
}

absl::Status Prune(const Client& client, const Options& options) {
  const bool removes = options.prune.yes;
  EMA_ASSIGN_OR_RETURN(const Runs runs, client.Stored());
  const Plan plan = PlanOf(runs, options.names, options.prune);
  if (removes && !plan.going.empty()) EMA_RETURN_IF_ERROR(CheckFolder(client));
  Runs gone;
  absl::Status status;
  std::set<std::string> damaged;
  for (const StoredRun& run : plan.going) {
    if (damaged.contains(run.name)) continue;
    const absl::Status one = removes ? client.Prune(run) : absl::OkStatus();
    if (one.ok()) gone.push_back(run);
    NoteFailure(one, status);
    if (absl::IsDataLoss(one)) {
      damaged.insert(run.name);
    } else if (!one.ok() && !absl::IsFailedPrecondition(one)) {
      break;
    }
  }
  std::string text = gone.empty() ? "" : RunsText(gone);
  for (const auto& [reason, some] : plan.staying) {
    absl::StrAppend(&text, "staying: ", TotalText(some), ", ", reason, "\n");
  }
  if (plan.going.empty()) {
    absl::StrAppend(&text, "nothing to remove\n");
  } else if (removes) {
    absl::StrAppend(&text, "removed ", TotalText(gone), "\n");
  } else {
    const auto served = std::ranges::count(gone, Standing::kCurrent, &StoredRun::standing);
    absl::StrAppend(&text, "would remove ", TotalText(gone),
                    served > 0 ? StrCat(", and with them the current average of ", served,
                                        served == 1 ? " model" : " models")
                               : "",
                    "; add --yes to do it\n");
  }
  Print(options, {{"removed", removes}, {"runs", ToJson(gone)}, {"disk_bytes", BytesOf(gone)}},
        text);
  if (plan.going.empty()) WarnOfDisks(client);
  return status;
}

absl::Status Stop(const Client& client, const Options& options) {
  EMA_ASSIGN_OR_RETURN(const bool stopped, client.Stop(options.force));
  Print(options, {{"stopped", stopped}, {"address", client.address()}},
        StrCat(stopped ? "stopped the daemon at " : "no daemon is running at ", client.address(),
               "\n"));
  return absl::OkStatus();
}

}  // namespace ema::cli
