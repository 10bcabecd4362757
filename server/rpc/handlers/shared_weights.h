// Turns the locations that a push names into addresses that are safe to read.

#ifndef EMA_SERVER_RPC_HANDLERS_SHARED_WEIGHTS_H_
#define EMA_SERVER_RPC_HANDLERS_SHARED_WEIGHTS_H_

#include <map>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "ema/v1/service.pb.h"
#include "server/core/shadow/cast.h"
#include "server/core/shadow/update.h"
#include "server/rpc/connections/connections.h"

namespace ema {

struct SharedWeights {
  std::vector<WeightsPart> parts;
  std::byte* commit_word = nullptr;  // If the push has one.
  bool any_on_gpu = false;
  std::vector<CastTarget> casts;
  std::map<uint64_t, std::shared_ptr<const Region>> regions;  // Keeps all of the above mapped.
};

// Checks every range against its region. `message` and `layout` outlive the result. `gpu` is the
// shadow's, if it is on one.
absl::StatusOr<SharedWeights> ResolveSharedWeights(const v1::SharedWeights& message,
                                                   const Layout& layout, const GpuDevice* gpu,
                                                   const Connection& connection);

// Adds the message's casts to `weights`, and checks them likewise.
absl::Status ResolveCasts(const v1::SharedWeights& message, const Layout& layout,
                          const std::vector<TrackSpec>& tracks, const Connection& connection,
                          SharedWeights& weights);

}  // namespace ema

#endif  // EMA_SERVER_RPC_HANDLERS_SHARED_WEIGHTS_H_
