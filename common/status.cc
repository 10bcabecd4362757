#include "common/status.h"

#include <cerrno>
#include <system_error>

#include "absl/strings/escaping.h"
#include "common/process_limits.h"
#include "common/text.h"

namespace ema {

absl::Status ErrnoError(absl::string_view action) {
  const int error = errno;
  // NOT_FOUND, OUT_OF_RANGE and the like have meanings of their own in the protocol.
  const bool exhausted = error == ENOMEM || error == ENOSPC || error == EDQUOT || error == EFBIG ||
                         error == EMFILE || error == ENFILE;
  const std::string limit = LimitBehind(error);
  return {exhausted ? absl::StatusCode::kResourceExhausted : absl::StatusCode::kInternal,
          absl::StrCat(action, limit.empty() ? "" : " (" + limit + ")", ": ",
                       std::generic_category().message(error))};
}

absl::Status WithContext(const absl::Status& status, absl::string_view context) {
  if (status.ok()) return status;
  return {status.code(), absl::StrCat(context, ": ", status.message())};
}

absl::Status AboutModel(const absl::Status& status, absl::string_view model) {
  if (status.ok()) return status;
  return WithContext(status, absl::StrCat("model ", Quoted(model)));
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
