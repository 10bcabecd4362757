// The RPCs. They see streams as plain functions, and so need no gRPC header.

#ifndef EMA_SERVER_RPC_HANDLERS_HANDLERS_H_
#define EMA_SERVER_RPC_HANDLERS_HANDLERS_H_

#include <functional>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "common/base/status.h"
#include "ema/v1/service.pb.h"
#include "server/core/model/registry.h"
#include "server/rpc/connections/connections.h"
#include "server/rpc/connections/daemon_hooks.h"
#include "server/storage/checkpoint/checkpointer.h"

namespace ema {

// What a handler has to work with during one call.
struct CallContext {
  // Sets `model`, and has the registry learn what the disk has of it. Empty means every model.
  absl::Status IsAbout(const std::string& name) {
    model = name;
    return shelf().Discover(name);
  }
  Shelf& shelf() const { return checkpointer.shelf(); }

  Registry& registry;
  Connections& connections;
  Checkpointer& checkpointer;
  // Whether the client has gone, or the daemon is stopping.
  absl::FunctionRef<bool()> cancelled;
  Right right = Right::kFull;
  std::string model;  // So that errors can name it.
};

// Both return false when the stream is over.
template <class Message>
using Reader = absl::FunctionRef<bool(Message&)>;
template <class Message>
using Writer = absl::FunctionRef<bool(const Message&)>;

// `hang_up` ends the call, from any thread.
absl::Status HandleAttach(CallContext& call, Reader<v1::AttachRequest> read,
                          Writer<v1::AttachResponse> write, std::function<void()> hang_up);
absl::Status HandleRegister(CallContext& call, Reader<v1::RegisterRequest> read,
                            v1::RegisterResponse& response);
absl::Status HandlePush(CallContext& call, Reader<v1::PushRequest> read,
                        v1::PushResponse& response);
absl::Status HandleSnapshot(CallContext& call, const v1::SnapshotRequest& request,
                            Writer<v1::SnapshotResponse> write);
absl::Status HandleReserve(CallContext& call, Reader<v1::ReserveRequest> read,
                           Writer<v1::ReserveResponse> write);
absl::Status HandleSynthesize(CallContext& call, Reader<v1::SynthesizeRequest> read,
                              Writer<v1::SynthesizeResponse> write);
absl::Status HandleWatch(CallContext& call, const v1::WatchRequest& request,
                         Writer<v1::WatchResponse> write);
absl::Status HandleFinish(CallContext& call, const v1::FinishRequest& request,
                          v1::FinishResponse& response);
absl::Status HandleStats(CallContext& call, const v1::StatsRequest& request,
                         v1::StatsResponse& response);
absl::Status HandleDelete(CallContext& call, const v1::DeleteRequest& request,
                          v1::DeleteResponse& response);
absl::Status HandleCheckpoint(CallContext& call, const v1::CheckpointRequest& request,
                              v1::CheckpointResponse& response);
absl::Status HandleList(CallContext& call, v1::ListResponse& response);
absl::Status HandleListStored(CallContext& call, const v1::ListStoredRequest& request,
                              v1::ListStoredResponse& response);
absl::Status HandlePrune(CallContext& call, const v1::PruneRequest& request);
absl::Status HandleDescribe(CallContext& call, const DaemonHooks& daemon,
                            const v1::DescribeRequest& request, v1::DescribeResponse& response);
absl::Status HandleStop(CallContext& call, const DaemonHooks& daemon,
                        const v1::StopRequest& request);

// Fills in the result's fields of `response` but its id, and returns what holds the result.
absl::StatusOr<std::shared_ptr<Reservation>> Synthesize(CallContext& call,
                                                        const v1::SynthesizeRequest& request,
                                                        MixProgress progress,
                                                        v1::SynthesizeResponse& response);

// Gives the rest of a stream, which must be data, to `sink.Read`.
template <class Message, class Sink>
absl::Status ReadData(Reader<Message> read, Sink& sink) {
  Message message;
  while (read(message)) {
    if (!message.has_data()) return InvalidError("a message that is not data came among the data");
    EMA_RETURN_IF_ERROR(sink.Read(message.data()));
  }
  return absl::OkStatus();
}

}  // namespace ema

#endif  // EMA_SERVER_RPC_HANDLERS_HANDLERS_H_
