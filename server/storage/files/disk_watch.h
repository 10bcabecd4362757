// Notices when the state folder has grown large, or its disk full.

#ifndef EMA_SERVER_STORAGE_FILES_DISK_WATCH_H_
#define EMA_SERVER_STORAGE_FILES_DISK_WATCH_H_

#include <cstdint>
#include <optional>
#include <string>

#include "common/base/mutex.h"
#include "common/base/stopwatch.h"
#include "server/storage/files/state_folder.h"

namespace ema {

struct DiskLimits {
  int64_t bytes = 20'000'000'000;
  int free_percent = 10;
};

// Thread-safe. Only `warning` never waits for the disk.
class DiskWatch {
 public:
  // `state` outlives it.
  DiskWatch(const StateFolder& state, const DiskLimits& limits) : state_(state), limits_(limits) {}

  // Looks now, unless the folder is so slow to walk that a caller should not wait for that.
  void Look();
  // For a loop. It looks so seldom that this takes a small share of the time.
  void LookIfDue();

  // As of the last look. Empty if all was well.
  std::string warning() const;

 private:
  void Measure();
  std::string Judge(int64_t bytes) const;

  const StateFolder& state_;
  const DiskLimits limits_;
  mutable Mutex mutex_;
  std::optional<Stopwatch> since_look_ ABSL_GUARDED_BY(mutex_);
  double look_seconds_ ABSL_GUARDED_BY(mutex_) = 0;
  std::string warning_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ema

#endif  // EMA_SERVER_STORAGE_FILES_DISK_WATCH_H_
