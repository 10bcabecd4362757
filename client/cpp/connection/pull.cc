#include "client/cpp/connection/pull.h"

#include <google/protobuf/arena.h>

#include <utility>

#include "client/cpp/connection/local_link.h"
#include "common/base/status.h"
#include "common/protocol/byte_stream.h"
#include "common/protocol/wire/wire.h"
#include "ema/v1/service.pb.h"

namespace ema {
namespace {

using Place = PullCall::Place;

absl::Status Malformed(absl::string_view what) {
  return absl::InternalError(absl::StrCat("the daemon's snapshot is malformed: ", what));
}

absl::Status ReadNext(Call& call, v1::SnapshotResponse& message) {
  if (call.Read(message)) return absl::OkStatus();
  EMA_RETURN_IF_ERROR(call.Finish());
  return Malformed("it ends early");
}

// Fills in all of `snapshot` but its data, and returns where the daemon says that data is.
absl::StatusOr<std::vector<Place>> ReadManifest(Call& call, Snapshot& snapshot) {
  v1::SnapshotResponse message;
  EMA_RETURN_IF_ERROR(ReadNext(call, message));
  const v1::SnapshotHeader header = message.header();
  snapshot.run_id = header.run_id();
  snapshot.track = header.track();
  snapshot.lineage = header.lineage();
  snapshot.loss = header.loss();
  snapshot.progress = FromWire(header.progress());
  EMA_ASSIGN_OR_RETURN(snapshot.state, FromWire(header.state()));

  Manifest manifest;
  std::vector<Place> places;
  while (std::ssize(manifest) < header.tensor_count()) {
    google::protobuf::Arena arena;  // Or most of the time goes to allocating the message's parts.
    v1::SnapshotResponse& listed = *message.New(&arena);
    EMA_RETURN_IF_ERROR(ReadNext(call, listed));
    manifest.reserve(manifest.size() + listed.manifest().tensors_size());
    for (const v1::SnapshotTensor& tensor : listed.manifest().tensors()) {
      EMA_ASSIGN_OR_RETURN(manifest.emplace_back(), FromWire(tensor.spec()));
      places.push_back({tensor.descriptor_index(), tensor.offset()});
    }
  }
  EMA_RETURN_IF_ERROR(ValidateManifest(manifest));
  snapshot.tensors.reserve(manifest.size());
  for (TensorSpec& spec : manifest) snapshot.tensors.push_back({std::move(spec)});
  return places;
}

absl::Status MapData(const std::vector<Fd>& fds, const std::vector<Place>& places,
                     Snapshot& snapshot) {
  std::vector<std::shared_ptr<const Mapping>> buffers;
  for (const Fd& fd : fds) {
    EMA_ASSIGN_OR_RETURN(const int64_t size, FileSize(fd));
    EMA_ASSIGN_OR_RETURN(Mapping mapping, Mapping::OfFile(fd, size, Mapping::Access::kPrivate));
    buffers.push_back(std::make_shared<const Mapping>(std::move(mapping)));
  }
  for (size_t i = 0; i < places.size(); ++i) {
    SnapshotTensor& tensor = snapshot.tensors[i];
    if (tensor.spec.rule == Rule::kIgnore) continue;
    const auto [buffer, offset] = places[i];
    const uint64_t size = buffer < buffers.size() ? buffers[buffer]->size() : 0;
    if (size == 0 || offset > size || static_cast<uint64_t>(tensor.spec.bytes()) > size - offset) {
      return Malformed(TensorText(tensor.spec.name) + " lies outside its buffer");
    }
    tensor.memory = buffers[buffer];
    tensor.data = tensor.memory->data() + offset;
  }
  return absl::OkStatus();
}

absl::Status StreamData(Call& call, const Patience& patience, Snapshot& snapshot) {
  std::vector<SnapshotTensor*> served;
  for (SnapshotTensor& tensor : snapshot.tensors) {
    if (tensor.spec.rule != Rule::kIgnore) served.push_back(&tensor);
  }
  EMA_RETURN_IF_ERROR(AllocateTensors(served));
  ByteStreamScatter scatter;
  int64_t total = 0;
  for (const SnapshotTensor* one : served) {
    scatter.Expect(one->spec.name, one->data, one->spec.bytes());
    total += one->spec.bytes();
  }
  ByteCount count(patience.on_progress, total);
  for (v1::SnapshotResponse message; call.Read(message);) {
    EMA_RETURN_IF_ERROR(scatter.Read(message.data()));
    count.Add(std::ssize(message.data()));
  }
  EMA_RETURN_IF_ERROR(call.Finish());
  return scatter.CheckComplete();
}

// Streams if there is no `link`.
absl::StatusOr<Snapshot> PullThrough(Channel& channel, LocalLink* link, v1::SnapshotRequest request,
                                     const Patience& patience) {
  if (link != nullptr) request.set_connection_id(link->id());
  Snapshot snapshot{.model = request.name(), .filtered = !request.names().empty()};
  EMA_ASSIGN_OR_RETURN(const PullCall pull, BeginPull(channel, request, patience, snapshot));
  const auto& [call, places] = pull;
  if (link == nullptr) {
    EMA_RETURN_IF_ERROR(StreamData(*call, patience, snapshot));
    return snapshot;
  }
  if (v1::SnapshotResponse extra; call->Read(extra)) return Malformed("it has data twice");
  EMA_RETURN_IF_ERROR(call->Finish());
  EMA_ASSIGN_OR_RETURN(const std::vector<Fd> fds, link->ReceiveBuffers(patience));
  EMA_RETURN_IF_ERROR(MapData(fds, places, snapshot));
  return snapshot;
}

}  // namespace

v1::SnapshotRequest RequestFor(const std::string& name, const Selection& selection) {
  v1::SnapshotRequest request;
  request.set_name(name);
  request.set_track(selection.track);
  if (selection.dtype) request.set_dtype(ToWire(*selection.dtype));
  request.mutable_names()->Add(selection.names.begin(), selection.names.end());
  return request;
}

absl::StatusOr<PullCall> BeginPull(Channel& channel, const v1::SnapshotRequest& request,
                                   const Patience& patience, Snapshot& snapshot) {
  PullCall pull;
  EMA_ASSIGN_OR_RETURN(pull.call, channel.Start("Snapshot", channel.WhileAtWork(patience)));
  pull.call->Write(request, true);
  EMA_ASSIGN_OR_RETURN(pull.places, ReadManifest(*pull.call, snapshot));
  return pull;
}

absl::Status AllocateTensors(std::span<SnapshotTensor* const> tensors) {
  int64_t bytes = 1;
  for (const SnapshotTensor* tensor : tensors)
    bytes += RoundUp(tensor->spec.bytes(), kTensorAlignment);
  EMA_RETURN_IF_ERROR(WithContext(CheckMemoryAvailable(bytes), "cannot take the snapshot"));
  EMA_ASSIGN_OR_RETURN(Mapping mapping, Mapping::Anonymous(bytes));
  const auto memory = std::make_shared<const Mapping>(std::move(mapping));
  std::byte* next = memory->data();
  for (SnapshotTensor* tensor : tensors) {
    tensor->memory = memory;
    tensor->data = std::exchange(next, next + RoundUp(tensor->spec.bytes(), kTensorAlignment));
  }
  return absl::OkStatus();
}

absl::StatusOr<Snapshot> Pull(Channel& channel, const std::string& name, const Selection& selection,
                              const Patience& patience, uint64_t tracker_id,
                              uint64_t reservation_id) {
  v1::SnapshotRequest request = RequestFor(name, selection);
  request.set_tracker_id(tracker_id);
  request.set_reservation_id(reservation_id);
  return Pull(channel, std::move(request), patience);
}

absl::StatusOr<Snapshot> Pull(Channel& channel, v1::SnapshotRequest request,
                              const Patience& patience) {
  request.set_takes_files(true);
  const absl::StatusOr<std::unique_ptr<LocalLink>> link = LocalLink::Connect(channel, patience);
  if (link.ok()) {
    absl::StatusOr<Snapshot> snapshot = PullThrough(channel, link->get(), request, patience);
    // Past a limit, the daemon still streams to the trainer.
    const bool may_stream =
        request.tracker_id() != 0 && absl::IsResourceExhausted(snapshot.status());
    if (!absl::IsUnimplemented(snapshot.status()) && !may_stream) return snapshot;
  } else if (!absl::IsNotFound(link.status())) {
    return link.status();
  }
  return PullThrough(channel, nullptr, request, patience);
}

}  // namespace ema
