// What this process knows of its daemons' releases. Thread-safe.

#ifndef EMA_CLIENT_CPP_CONNECTION_RELEASES_H_
#define EMA_CLIENT_CPP_CONNECTION_RELEASES_H_

#include <string>

#include "absl/strings/string_view.h"

namespace ema {

// If it is not this client's, says so on stderr, unless that was the last one noted there.
void NoteRelease(const std::string& address, absl::string_view release);

// Empty until the daemon has answered.
std::string ReleaseAt(const std::string& address);

// Names both releases, and what to do. Empty unless they are known to differ.
std::string ReleaseMismatch(const std::string& address);

}  // namespace ema

#endif  // EMA_CLIENT_CPP_CONNECTION_RELEASES_H_
