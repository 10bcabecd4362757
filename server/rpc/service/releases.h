#ifndef EMA_SERVER_RPC_SERVICE_RELEASES_H_
#define EMA_SERVER_RPC_SERVICE_RELEASES_H_

#include <set>
#include <string>

#include "absl/strings/string_view.h"
#include "common/base/mutex.h"

namespace ema {

// Logs each release of a client that is not the daemon's, once. Thread-safe.
class ClientReleases {
 public:
  // Empty for a client that names none, such as generated stubs.
  void Note(absl::string_view release);

 private:
  Mutex mutex_;
  std::set<std::string> logged_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ema

#endif  // EMA_SERVER_RPC_SERVICE_RELEASES_H_
