// Early returns for absl::Status, and the statuses that both sides make.

#ifndef EMA_COMMON_BASE_STATUS_H_
#define EMA_COMMON_BASE_STATUS_H_

#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"

#define EMA_RETURN_IF_ERROR(expression)                               \
  do {                                                                \
    if (::absl::Status ema_status = (expression); !ema_status.ok()) { \
      return ema_status;                                              \
    }                                                                 \
  } while (false)

#define EMA_JOIN_TOKENS(a, b) a##b
#define EMA_JOIN(a, b) EMA_JOIN_TOKENS(a, b)
// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define EMA_ASSIGN_OR_RETURN_AS(result, target, expression) \
  auto result = (expression);                               \
  if (!result.ok()) return std::move(result).status();      \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)
#define EMA_ASSIGN_OR_RETURN(target, expression) \
  EMA_ASSIGN_OR_RETURN_AS(EMA_JOIN(ema_result_, __LINE__), target, expression)

namespace ema {

// The failure of the system call that just set errno. It is defined in process_limits.cc, since it
// names the limit that was hit.
absl::Status ErrnoError(absl::string_view action);

// `status` with "context: " before its message. OK stays OK.
absl::Status WithContext(const absl::Status& status, absl::string_view context);

// `status` with "; advice" after its message. OK stays OK.
absl::Status WithAdvice(const absl::Status& status, absl::string_view advice);

// `status` as said of one model.
absl::Status AboutModel(const absl::Status& status, absl::string_view model);

// `text` in double quotes, with control characters escaped.
std::string Quoted(absl::string_view text);

// The caller's tensors or tracks are not the registered ones.
template <class... Parts>
absl::Status MismatchError(const Parts&... parts) {
  return absl::FailedPreconditionError(absl::StrCat(parts...));
}

// A step is not ahead of the last one.
template <class... Parts>
absl::Status StepError(const Parts&... parts) {
  return absl::OutOfRangeError(absl::StrCat(parts...));
}

// A request makes no sense, whatever the daemon holds.
template <class... Parts>
absl::Status InvalidError(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

}  // namespace ema

#endif  // EMA_COMMON_BASE_STATUS_H_
