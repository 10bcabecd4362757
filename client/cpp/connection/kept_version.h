// The daemon's newest version of a run, which the trainer keeps alive for the next daemon.

#ifndef EMA_CLIENT_CPP_CONNECTION_KEPT_VERSION_H_
#define EMA_CLIENT_CPP_CONNECTION_KEPT_VERSION_H_

#include <cstdint>
#include <vector>

#include "common/os/memfd.h"
#include "common/schedule/schedule.h"
#include "common/tensor/tensor.h"

namespace ema {

// As ema.v1.FdResponse.Version. It takes no memory of its own while its daemon lives.
struct KeptVersion {
  uint32_t ticket = 0;
  std::vector<Fd> buffers;  // The constants, and then each track.
  std::vector<TrackProgress> tracks;
  std::vector<Rule> rules;  // Empty if they are those of the version before.
};

}  // namespace ema

#endif  // EMA_CLIENT_CPP_CONNECTION_KEPT_VERSION_H_
