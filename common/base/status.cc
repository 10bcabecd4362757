#include "common/base/status.h"
#include "common/base/reason.h"

#include "absl/strings/escaping.h"
#include "common/base/text.h"

namespace ema {

absl::Status WithContext(const absl::Status& status, absl::string_view context) {
  if (status.ok()) return status;
  return Reworded(status, status.code(), absl::StrCat(context, ": ", status.message()));
}

absl::Status WithAdvice(const absl::Status& status, absl::string_view advice) {
  if (status.ok()) return status;
  return Reworded(status, status.code(), absl::StrCat(status.message(), "; ", advice));
}

absl::Status AboutModel(const absl::Status& status, absl::string_view model) {
  if (status.ok()) return status;
  return Because(kAboutModel, WithContext(status, absl::StrCat("model ", Quoted(model))));
}

std::string Quoted(absl::string_view text) {
  // gRPC drops a status whose message outgrows its 8 KiB of metadata.
  constexpr size_t kLongest = 400;
  const bool cut = text.size() > kLongest;
  size_t length = cut ? kLongest : text.size();
  while (cut && length > 0 && (text[length] & 0xC0) == 0x80) --length;  // Keep UTF-8 whole.
  return absl::StrCat("\"", Printable(absl::Utf8SafeCEscape(text.substr(0, length))),
                      cut ? "...\"" : "\"");
}

}  // namespace ema
