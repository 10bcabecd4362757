// Makes names, which anyone may choose, safe to show.

#ifndef EMA_COMMON_BASE_TEXT_H_
#define EMA_COMMON_BASE_TEXT_H_

#include <string>

#include "absl/strings/string_view.h"

namespace ema {

bool IsUtf8(absl::string_view text);

// `text` with an escape, such as \x1b or \u202e, for each byte that is not UTF-8 and each character
// that would act on a terminal, end a line, reorder it or hide in it. Harmless to repeat.
std::string Printable(absl::string_view text);

}  // namespace ema

#endif  // EMA_COMMON_BASE_TEXT_H_
