// The streaming RPCs. They see streams as plain functions, and so need no gRPC header.

#ifndef EMA_SERVER_RPC_HANDLERS_HANDLERS_H_
#define EMA_SERVER_RPC_HANDLERS_HANDLERS_H_

#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "common/base/status.h"
#include "ema/v1/service.pb.h"
#include "server/core/model/registry.h"
#include "server/rpc/connections/connections.h"
#include "server/storage/archive/archiver.h"

namespace ema {

// What a handler has to work with during one call.
struct CallContext {
  Registry& registry;
  Connections& connections;
  // Whether the client has gone, or the daemon is stopping.
  absl::FunctionRef<bool()> cancelled;
  Archiver* archiver = nullptr;  // Null in a daemon that has no state folder.
  // Set by the handler once it is known, so that errors can name it.
  std::string model;
};

// Both return false when the stream is over.
template <class Message>
using Reader = absl::FunctionRef<bool(Message&)>;
template <class Message>
using Writer = absl::FunctionRef<bool(const Message&)>;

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

// Fills in the result's fields of `response` but its id, and returns what holds the result.
absl::StatusOr<std::shared_ptr<Reservation>> Synthesize(CallContext& call,
                                                        const v1::SynthesizeRequest& request,
                                                        MixProgress progress,
                                                        v1::SynthesizeResponse& response);

absl::Status HandleWatch(CallContext& call, const v1::WatchRequest& request,
                         Writer<v1::WatchResponse> write);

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
