#include "server/rpc/service/releases.h"

#include "common/base/release.h"
#include "server/log/log.h"

namespace ema {
namespace {

// A client chooses the text, and must not fill the memory or the log with it.
constexpr size_t kMostReleases = 64;
constexpr size_t kMaxReleaseBytes = 64;

}  // namespace

void ClientReleases::Note(absl::string_view release) {
  if (release.empty() || release == Release()) return;
  release = release.substr(0, kMaxReleaseBytes);
  const MutexLock lock(mutex_);
  if (logged_.size() == kMostReleases || !logged_.emplace(release).second) return;
  Log(LogLevel::kWarning, "release_mismatch", {{"client", release}, {"daemon", Release()}});
}

}  // namespace ema
