#include "client/cpp/connection/warning.h"

#include <iostream>
#include <set>

#include "absl/strings/str_cat.h"
#include "common/base/mutex.h"
#include "common/base/text.h"

namespace ema {

void PrintWarning(const std::string& text) {
  std::cerr << absl::StrCat("ema-sidecar: warning: ", Printable(text), "\n");
}

bool IsFirstTime(const std::string& topic) {
  struct Printed {
    Mutex mutex;
    std::set<std::string> texts ABSL_GUARDED_BY(mutex);
  };
  // Never destroyed, since a tracker may still be finishing when the process exits.
  static auto* const printed = new Printed();
  const MutexLock lock(printed->mutex);
  return printed->texts.insert(topic).second;
}

void PrintWarningOnce(const std::string& text) {
  if (IsFirstTime(text)) PrintWarning(text);
}

}  // namespace ema
