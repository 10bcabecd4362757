// Turns the messages of a Register call into a Registration, within the daemon's limits.

#ifndef EMA_SERVER_RPC_HANDLERS_REGISTRATION_REQUEST_H_
#define EMA_SERVER_RPC_HANDLERS_REGISTRATION_REQUEST_H_

#include "server/rpc/handlers/handlers.h"

namespace ema {

// All but the manifest.
absl::StatusOr<Registration> RegistrationOf(const v1::RegisterHeader& header, const Limits& limits);

// Reads the batches that follow the header.
absl::StatusOr<Manifest> ReadTensorSpecs(const Registry& registry, Reader<v1::RegisterRequest> read,
                                         int64_t count);

}  // namespace ema

#endif  // EMA_SERVER_RPC_HANDLERS_REGISTRATION_REQUEST_H_
