// How much of the process's limits each kind of newcomer leaves to those that matter more. So near
// a limit readers are refused first, then new models, and a run that is going on comes last.

#ifndef EMA_SERVER_COMPUTE_HEADROOM_H_
#define EMA_SERVER_COMPUTE_HEADROOM_H_

#include <cstdint>

namespace ema {

// Each leaves one part in this many of the descriptors. A socket gets further than both, so that
// their refusals can be told. What it leaves is for pushes and checkpoints.
inline constexpr int kReaderFileParts = 4;
inline constexpr int kModelFileParts = 8;
inline constexpr int kSocketFileParts = 16;

// A buffer that can be done without leaves one part in this many of its own size free on the
// machine, since the trainer's memory is not constant.
inline constexpr int64_t kTrainerMemoryParts = 8;

// Address space that a reader leaves: enough for the calls of a few trainers that stream.
inline constexpr int64_t kReaderSpareBytes = int64_t{64} << 20;
// And for each reader's call, since it may yet take a stack and a few messages.
inline constexpr int64_t kBytesPerReader = int64_t{4} << 20;
// Threads that a reader's call leaves: for a few pushes, a checkpoint and gRPC's own.
inline constexpr int kReaderSpareThreads = 8;

}  // namespace ema

#endif  // EMA_SERVER_COMPUTE_HEADROOM_H_
