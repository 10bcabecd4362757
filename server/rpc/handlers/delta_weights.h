// Brings a model's delta base up to the step of a push that is a delta.

#ifndef EMA_SERVER_RPC_HANDLERS_DELTA_WEIGHTS_H_
#define EMA_SERVER_RPC_HANDLERS_DELTA_WEIGHTS_H_

#include <memory>

#include "server/core/intake/delta_base.h"
#include "server/rpc/handlers/handlers.h"

namespace ema {

// Reads the rest of the stream into `delta_base`, which it makes anew if need be. False if the
// delta's base is not here, or the checksum is another. `layout` is that of `base`, with the push's
// rule changes made.
absl::StatusOr<bool> ReceiveDelta(const Placement& placement, const Version& base,
                                  const std::shared_ptr<const Layout>& layout,
                                  const v1::PushHeader& header, Reader<v1::PushRequest> read,
                                  std::unique_ptr<DeltaBase>& delta_base);

}  // namespace ema

#endif  // EMA_SERVER_RPC_HANDLERS_DELTA_WEIGHTS_H_
