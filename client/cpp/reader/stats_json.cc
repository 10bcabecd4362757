#include <nlohmann/json.hpp>

#include "ema/client.h"

namespace ema {
namespace {

using Json = nlohmann::ordered_json;

Json ToJson(const TrackStats& track) {
  return {{"name", track.name},       {"schedule", track.schedule},   {"step", track.step},
          {"decay", track.decay},     {"half_life", track.half_life}, {"applied", track.applied},
          {"skipped", track.skipped}, {"distance", track.distance},   {"bytes", track.bytes}};
}

Json ToJson(const ShardStats& shard) {
  return {{"rank", shard.rank},
          {"address", shard.address},
          {"state", RunStateName(shard.state)},
          {"step", shard.step},
          {"answered_step", shard.answered_step},
          {"rejected", shard.rejected},
          {"bytes_held", shard.bytes_held}};
}

Json ToJson(const ModelStats& model) {
  Json shards = Json::array();
  for (const ShardStats& shard : model.shards) shards.push_back(ToJson(shard));
  Json tracks = Json::array();
  for (const TrackStats& track : model.tracks) tracks.push_back(ToJson(track));
  return {{"name", model.name},
          {"run_id", model.run_id},
          {"state", RunStateName(model.state)},
          {"step", model.step},
          {"tensors", model.tensors},
          {"applied", model.applied},
          {"repeated", model.repeated},
          {"skipped", model.skipped},
          {"rejected", model.rejected},
          {"revoked", model.revoked},
          {"disturbed", model.disturbed},
          {"last_update_seconds", model.last_update_seconds},
          {"total_update_seconds", model.total_update_seconds},
          {"trainer_wait_seconds", model.trainer_wait_seconds},
          {"trainer_stall_seconds", model.trainer_stall_seconds},
          {"bytes_held", model.bytes_held},
          {"reader_bytes", model.reader_bytes},
          {"transport", model.transport},
          {"capture", model.capture},
          {"device", model.device},
          {"shadow_dtype", std::string(DtypeName(model.shadow_dtype))},
          {"durable_step", model.durable_step ? Json(*model.durable_step) : Json()},
          {"checkpoints", model.checkpoints},
          {"checkpoint_failures", model.checkpoint_failures},
          {"checkpoint_error", model.checkpoint_error},
          {"last_checkpoint_seconds", model.last_checkpoint_seconds},
          {"archived_steps", model.archived_steps},
          {"archive_bytes", model.archive_bytes},
          {"archive_missed", model.archive_missed},
          {"archive_error", model.archive_error},
          {"answered_step", model.answered_step},
          {"last_push_bytes", model.last_push_bytes},
          {"shards", shards},
          {"late_ranks", model.late_ranks},
          {"missing_ranks", model.missing_ranks},
          {"tracks", tracks}};
}

}  // namespace

std::string StatsJson(const std::vector<ModelStats>& models) {
  Json all = Json::array();
  for (const ModelStats& model : models) all.push_back(ToJson(model));
  return all.dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
}

}  // namespace ema
