// Settings as people type them, and as editors and shells leave them.

#ifndef EMA_COMMON_BASE_TYPED_H_
#define EMA_COMMON_BASE_TYPED_H_

#include <string>
#include <vector>

#include "absl/strings/string_view.h"

namespace ema {

// Without a byte-order mark, and without the spaces and line ends around it.
std::string Trimmed(absl::string_view text);

// Trimmed and in lower case, to be compared with a word of ours.
std::string Keyword(absl::string_view text);

// A device as the programs spell it, such as "cpu", "cuda:1" or "GPU-" and a UUID.
std::string TypedDevice(absl::string_view text);

// Without a line end, and with the home folder for a "~/" that no shell has seen. Spaces stay.
std::string TypedPath(absl::string_view text);

// The trimmed value of an environment variable. Empty if it is not set.
std::string Variable(const std::string& name);

// A program's arguments, without the line ends of a script that was saved on Windows. The last
// comes first, as CLI11 takes them.
std::vector<std::string> ReversedArguments(int argc, char** argv);

}  // namespace ema

#endif  // EMA_COMMON_BASE_TYPED_H_
