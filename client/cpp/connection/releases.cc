#include "client/cpp/connection/releases.h"

#include <map>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/cpp/connection/warning.h"
#include "common/base/mutex.h"
#include "common/base/release.h"
#include "common/base/text.h"

namespace ema {
namespace {

struct Releases {
  Mutex mutex;
  std::map<std::string, std::string> by_address ABSL_GUARDED_BY(mutex);
};

// Never destroyed, since a tracker may still be finishing when the process exits.
Releases& Known() {
  static auto* const known = new Releases();
  return *known;
}

}  // namespace

void NoteRelease(const std::string& address, absl::string_view release) {
  {
    Releases& known = Known();
    const std::string shown = Printable(release);
    const MutexLock lock(known.mutex);
    if (std::exchange(known.by_address[address], shown) == shown) return;
  }
  const std::string mismatch = ReleaseMismatch(address);
  if (!mismatch.empty()) PrintWarning(mismatch);
}

std::string ReleaseAt(const std::string& address) {
  Releases& known = Known();
  const MutexLock lock(known.mutex);
  const auto found = known.by_address.find(address);
  return found == known.by_address.end() ? "" : found->second;
}

std::string ReleaseMismatch(const std::string& address) {
  const std::string release = ReleaseAt(address);
  if (release.empty() || release == Release()) return "";
  return absl::StrCat("this client is release ", Release(), ", and the daemon at ", address, " is ",
                      release, "; install the same release on both sides, and restart the daemon");
}

}  // namespace ema
