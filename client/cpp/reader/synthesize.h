#ifndef EMA_CLIENT_CPP_READER_SYNTHESIZE_H_
#define EMA_CLIENT_CPP_READER_SYNTHESIZE_H_

#include <string>
#include <vector>

#include "client/cpp/shards/family.h"
#include "ema/client.h"

namespace ema {

// Has every shard of a model synthesise these widths at one step, all at once, and takes the
// results.
absl::StatusOr<std::vector<Snapshot>> SynthesizeAverages(Daemons daemons, const std::string& name,
                                                         const std::vector<double>& sigma_rels,
                                                         const SnapshotOptions& options,
                                                         const Patience& patience);

}  // namespace ema

#endif  // EMA_CLIENT_CPP_READER_SYNTHESIZE_H_
