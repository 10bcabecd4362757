#include "client/cli/commands.h"

#include <iostream>
#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "client/cli/display/table.h"
#include "client/cli/parse_schedule.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/tensor/shards.h"

namespace ema::cli {
namespace {

using Json = nlohmann::ordered_json;

void Print(const Options& options, const Json& json, const std::string& text) {
  if (options.json) {
    std::cout << json.dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) << '\n';
    return;
  }
  const char* separator = "";
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    std::cout << std::exchange(separator, "\n") << Printable(line);
  }
}

void Warn(const std::vector<std::string>& warnings) {
  for (const std::string& warning : warnings) {
    std::cerr << "emactl: warning: " << Printable(warning) << '\n';
  }
}

}  // namespace

absl::Status Health(const Client& client, const Options& options) {
  absl::Status status = client.Health();
  const std::string word = status.ok() ? "SERVING" : "NOT_SERVING";
  Print(options, {{"status", word}, {"address", client.address()}}, word + "\n");
  return status;
}

absl::Status List(const Client& client, const Options& options) {
  EMA_ASSIGN_OR_RETURN(const std::vector<ModelStats> models, client.Stats());
  Json rows = Json::array();
  for (const ModelStats& model : models) {
    Json tracks = Json::array();
    for (const TrackStats& track : model.tracks) tracks.push_back(track.name);
    rows.push_back({{"name", model.name},
                    {"state", RunStateName(model.state)},
                    {"step", model.step},
                    {"bytes_held", model.bytes_held},
                    {"tracks", tracks}});
  }
  Print(options, rows, ListText(models));
  return absl::OkStatus();
}

absl::Status Stats(const Client& client, const Options& options) {
  if (!options.name.empty()) {
    EMA_ASSIGN_OR_RETURN(const ModelStats model, client.Stats(options.name));
    Print(options, Json::parse(StatsJson({model})).front(), StatsText(model));
    return absl::OkStatus();
  }
  EMA_ASSIGN_OR_RETURN(const std::vector<ModelStats> models, client.Stats());
  std::string text = models.empty() ? "no models\n" : "";
  for (const ModelStats& model : models) text += (text.empty() ? "" : "\n") + StatsText(model);
  Print(options, Json::parse(StatsJson(models)), text);
  return absl::OkStatus();
}

absl::Status Pull(const Client& client, const Options& options) {
  SnapshotOptions wanted = options.snapshot;
  wanted.selection.defer = true;
  if (!options.dtype.empty()) wanted.selection.dtype = DtypeFromName(options.dtype);
  EMA_ASSIGN_OR_RETURN(const Snapshot snapshot, client.GetSnapshot(options.name, wanted));
  EMA_RETURN_IF_ERROR(snapshot.Save(options.output, options.client.on_progress));
  for (const auto& [rank, step] : snapshot.behind) {
    std::cerr << "emactl: warning: the values of rank " << rank << " are of step " << step << '\n';
  }
  Json json = {{"name", snapshot.model},
               {"track", snapshot.track},
               {"step", snapshot.step()},
               {"run_id", snapshot.run_id},
               {"file", options.output}};
  std::string what = "track " + snapshot.track;
  if (const std::optional<Synthesis>& synthesis = snapshot.synthesis) {
    Warn(synthesis->warnings);
    json["sigma_rel"] = synthesis->sigma_rel;
    json["profile_error"] = synthesis->profile_error;
    what = absl::StrFormat("sigma_rel %s (profile error %.2f%%)", snapshot.track,
                           100 * synthesis->profile_error);
  }
  Print(options, json,
        absl::StrCat("wrote step ", snapshot.step(), " of ", snapshot.model, ", ", what, ", to ",
                     options.output, "\n"));
  return absl::OkStatus();
}

absl::Status Import(const Client& client, const Options& options) {
  ImportOptions wanted = options.import;
  EMA_ASSIGN_OR_RETURN(wanted.schedule, ParseSchedule(options.schedule));
  EMA_ASSIGN_OR_RETURN(const Imported imported, client.Import(options.name, options.input, wanted));
  Warn(imported.warnings);
  Print(options,
        {{"name", options.name},
         {"track", imported.track},
         {"step", imported.step},
         {"run_id", imported.run_id},
         {"tensors", imported.tensors},
         {"file", options.input}},
        absl::StrCat("imported ", options.input, " as step ", imported.step, " of ", options.name,
                     ", track ", imported.track, "\n"));
  return absl::OkStatus();
}

absl::Status Checkpoint(const Client& client, const Options& options) {
  std::vector<Durable> models;
  if (options.name.empty()) {
    EMA_ASSIGN_OR_RETURN(models, client.Checkpoint());
  } else {
    EMA_ASSIGN_OR_RETURN(models.emplace_back(), client.Checkpoint(options.name));
  }
  Json rows = Json::array();
  std::string text = models.empty() ? "no models\n" : "";
  for (const auto& [name, step, bytes] : models) {
    rows.push_back({{"name", name}, {"step", step}, {"bytes", bytes}});
    absl::StrAppend(&text, "step ", step, " of ", name, " is durable (", BytesText(bytes), ")\n");
  }
  Print(options, options.name.empty() ? rows : rows.front(), text);
  return absl::OkStatus();
}

absl::Status Delete(const Client& client, const Options& options) {
  const absl::StatusOr<ModelStats> model = client.Stats(options.name);
  if (absl::IsUnavailable(model.status())) return model.status();
  EMA_RETURN_IF_ERROR(client.Delete(options.name, options.checkpoints));
  if (model.ok() && !model->missing_ranks.empty()) {
    std::cerr << "emactl: warning: not at these addresses, and so not deleted: "
              << RanksText(model->missing_ranks) << '\n';
  }
  Print(options, {{"deleted", options.name}}, absl::StrCat("deleted ", options.name, "\n"));
  return absl::OkStatus();
}

}  // namespace ema::cli
