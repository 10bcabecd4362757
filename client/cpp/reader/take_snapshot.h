#ifndef EMA_CLIENT_CPP_READER_TAKE_SNAPSHOT_H_
#define EMA_CLIENT_CPP_READER_TAKE_SNAPSHOT_H_

#include <string>

#include "client/cpp/shards/family.h"
#include "ema/client.h"

namespace ema {

// A track of a model, or of all its shards. With `may_be_earlier`, shards that were restored at
// unequal steps give the newest step that they all have in checkpoints.
absl::StatusOr<Snapshot> TakeSnapshot(Daemons daemons, const std::string& name,
                                      const SnapshotOptions& options, bool may_be_earlier,
                                      const Patience& patience);

}  // namespace ema

#endif  // EMA_CLIENT_CPP_READER_TAKE_SNAPSHOT_H_
