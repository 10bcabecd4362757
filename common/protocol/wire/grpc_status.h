// The one place where absl::Status meets grpc::Status. Their codes have the same numbers.

#ifndef EMA_COMMON_PROTOCOL_WIRE_GRPC_STATUS_H_
#define EMA_COMMON_PROTOCOL_WIRE_GRPC_STATUS_H_

#include <grpcpp/support/status.h>

#include <string>

#include "absl/status/status.h"

namespace ema {

// The field of a call's metadata that names it for the Inquire RPC.
inline constexpr const char* kCallField = "ema-call";
// The field of a failed call's trailing metadata that lists the error's reasons.
inline constexpr const char* kReasonsField = "ema-reasons";

inline grpc::Status ToGrpc(const absl::Status& status) {
  // gRPC replaces a status that outgrows its 8 KiB of metadata, and escaping can triple a message.
  constexpr size_t kLongest = 2400;
  return {static_cast<grpc::StatusCode>(status.code()),
          std::string(status.message().substr(0, kLongest))};
}

inline absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

}  // namespace ema

#endif  // EMA_COMMON_PROTOCOL_WIRE_GRPC_STATUS_H_
