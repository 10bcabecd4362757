#include "client/cpp/shards/assembly.h"

#include <utility>

#include "client/cpp/connection/pull.h"
#include "common/base/status.h"
#include "common/protocol/byte_stream.h"
#include "ema/v1/service.pb.h"

namespace ema {

absl::StatusOr<Snapshot> Assembly::Begin(std::shared_ptr<const ShardPins> pins,
                                         const std::string& name, const Selection& selection,
                                         const Patience& patience) {
  const std::optional<Dtype> dtype = selection.dtype;
  EMA_RETURN_IF_ERROR(AboutModel(ValidateCast(dtype), name));
  const auto self = std::make_shared<Assembly>();
  self->pins_ = std::move(pins);
  self->selection_ = selection;
  self->patience_ = patience;
  Snapshot whole{.model = name, .state = RunState::kFinished, .filtered = !selection.names.empty()};
  for (const ShardPin& pin : *self->pins_) {
    v1::SnapshotRequest request = RequestFor(pin.name, {selection.track, {}, selection.names});
    request.set_reservation_id(pin.id);
    request.set_manifest_only(true);
    Snapshot shard;
    EMA_RETURN_IF_ERROR(BeginPull(*pin.daemon, request, patience, shard).status());
    whole.track = shard.track;
    whole.run_id = shard.run_id;
    whole.lineage = shard.lineage;
    if (whole.loss.empty()) whole.loss = shard.loss;
    if (whole.state != RunState::kCrashed && shard.state != RunState::kFinished) {
      whole.state = shard.state;
    }
    if (shard.step() >= whole.step()) whole.progress = shard.progress;
    whole.behind[pin.rank] = shard.step();
    Manifest& manifest = self->shards_.emplace_back();
    for (SnapshotTensor& tensor : shard.tensors) {
      if (dtype && IsFloat(tensor.spec.dtype)) tensor.spec.dtype = *dtype;
      manifest.push_back(std::move(tensor.spec));
    }
  }
  std::erase_if(whole.behind, [&](const auto& shard) { return shard.second == whole.step(); });

  absl::StatusOr<std::vector<Tiled>> tensors = Tile(self->shards_);
  EMA_RETURN_IF_ERROR(AboutModel(tensors.status(), name));
  self->tensors_ = *std::move(tensors);
  if (self->tensors_.empty()) return AboutModel(NoTensorMatches(selection.names), name);
  for (const Tiled& tensor : self->tensors_) whole.tensors.push_back({tensor.spec});
  whole.deferred = self;
  return whole;
}

absl::Status Assembly::Read(std::span<const Wanted> wanted, Sink sink) const {
  // By rank and tensor, the wanted ones that it has some of.
  std::map<size_t, std::map<size_t, std::vector<size_t>>> uses;
  int64_t total = 0;
  for (size_t i = 0; i < wanted.size(); ++i) {
    total += wanted[i].spec.bytes();
    for (const auto& [rank, tensor] : tensors_[wanted[i].tensor].tiles) {
      if (MayOverlap(shards_[rank][tensor], wanted[i].spec)) uses[rank][tensor].push_back(i);
    }
  }
  ByteCount count(patience_.on_progress, total);
  const auto counted = [&](size_t i, int64_t offset, absl::string_view bytes) {
    count.Add(std::ssize(bytes));
    return sink(i, offset, bytes);
  };
  for (const auto& [rank, of_rank] : uses)
    EMA_RETURN_IF_ERROR(ReadShard(rank, of_rank, wanted, counted));
  return absl::OkStatus();
}

absl::Status Assembly::ReadShard(size_t rank, const std::map<size_t, std::vector<size_t>>& uses,
                                 std::span<const Wanted> wanted, Sink sink) const {
  const ShardPin& pin = (*pins_)[rank];
  v1::SnapshotRequest request = RequestFor(pin.name, selection_);
  request.set_reservation_id(pin.id);
  ByteStreamReader reader;
  for (const auto& use : uses) {
    request.add_positions(use.first);
    reader.Expect(shards_[rank][use.first].name, shards_[rank][use.first].bytes());
  }
  Snapshot shard;
  EMA_ASSIGN_OR_RETURN(const PullCall pull, BeginPull(*pin.daemon, request, patience_, shard));
  const auto place = [&](size_t index, int64_t offset, absl::string_view bytes) -> absl::Status {
    const size_t tensor = request.positions(static_cast<int>(index));
    for (const size_t i : uses.at(tensor)) {
      EMA_RETURN_IF_ERROR(
          ForEachOverlap(shards_[rank][tensor], wanted[i].spec, offset, bytes,
                         [&](int64_t at, absl::string_view some) { return sink(i, at, some); }));
    }
    return absl::OkStatus();
  };
  for (v1::SnapshotResponse message; pull.call->Read(message);) {
    EMA_RETURN_IF_ERROR(reader.Read(message.data(), place));
  }
  EMA_RETURN_IF_ERROR(pull.call->Finish());
  return reader.CheckComplete();
}

}  // namespace ema
