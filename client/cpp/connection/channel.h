// gRPC calls that can be interrupted and that time out on a lack of progress. The client's only
// file with gRPC in it is this one's source.

#ifndef EMA_CLIENT_CPP_CONNECTION_CHANNEL_H_
#define EMA_CLIENT_CPP_CONNECTION_CHANNEL_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "client/cpp/connection/patience.h"
#include "common/protocol/address.h"
#include "ema/credentials.h"

namespace google::protobuf {
class Message;
}

namespace ema {

using Message = google::protobuf::Message;

// One call of any kind. Destroying it cancels it. For one thread.
class Call {
 public:
  virtual ~Call() = default;

  // Both return false when the call is over, and Finish then says why.
  virtual bool Write(const Message& message, bool last) = 0;
  virtual bool Read(Message& message) = 0;

  // Call it once, after a Read has returned false.
  virtual absl::Status Finish() = 0;

  // Ends the requests and waits for a call's single response.
  virtual absl::Status Complete(Message& response) = 0;

  // Reads a response that has to come. `what` names the call, for a daemon that ends it instead.
  absl::Status Expect(Message& response, const std::string& what) {
    if (Read(response)) return absl::OkStatus();
    const absl::Status status = Finish();
    return status.ok() ? absl::UnavailableError("the daemon ended the " + what) : status;
  }
};

// Thread-safe. It connects when it is used, and again after the daemon has gone.
class Channel {
 public:
  // Fails in the forked child of a process that has used gRPC.
  static absl::StatusOr<std::shared_ptr<Channel>> Create(const Address& address,
                                                         const Credentials& credentials = {});
  virtual ~Channel() = default;

  virtual const Address& address() const = 0;
  // Empty if there is none. For the daemon's eyes alone.
  virtual const std::string& token() const = 0;

  // Starts an RPC of ema.v1.EmaService. The channel outlives the call.
  virtual absl::StatusOr<std::unique_ptr<Call>> Start(const std::string& rpc,
                                                      Patience patience) = 0;

  // gRPC learns that a connection is dead only by using it. So if `attempt` fails on one that is
  // older than itself, it runs once more, on a new one. It must be harmless to repeat.
  virtual absl::Status Reconnecting(absl::FunctionRef<absl::Status()> attempt) = 0;

  virtual absl::Status CheckHealth(const Patience& patience) = 0;

  absl::Status Unary(const std::string& rpc, const Message& request, Message& response,
                     const Patience& patience);

  // Unary, for a call that is harmless to repeat and may take long: Reconnecting and WhileAtWork.
  absl::Status Ask(const std::string& rpc, const Message& request, Message& response,
                   const Patience& patience);

  // `patience`, for a call whose work grows with the model: it makes progress for as long as the
  // daemon says that it is at work.
  Patience WhileAtWork(Patience patience);

  // Returns once the call of this id can have no further effect.
  absl::Status GiveUp(uint64_t call_id, const Patience& patience);

  // Makes a timeout of Await into an UNAVAILABLE error that names the daemon.
  absl::Status Explain(const absl::Status& waited) const;
};

// An error if this process was forked from one that has used the client.
absl::Status CheckNotForked();

// Owns what has sockets or threads. A forked child leaves it alone, since those are the parent's.
template <class T>
struct DeleteUnlessForked {
  DeleteUnlessForked(std::default_delete<T> /*plain*/ = {}) {}  // NOLINT(*-explicit-*)
  void operator()(T* object) const {
    if (CheckNotForked().ok()) delete object;
  }
};
template <class T>
using ParentsPtr = std::unique_ptr<T, DeleteUnlessForked<T>>;

}  // namespace ema

#endif  // EMA_CLIENT_CPP_CONNECTION_CHANNEL_H_
