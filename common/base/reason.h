// What code may ask about an error besides its code. No code looks at an error's text.

#ifndef EMA_COMMON_BASE_REASON_H_
#define EMA_COMMON_BASE_REASON_H_

#include <string>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace ema {

// A status can have several. They lie in its payload, and survive WithContext and Reworded.
struct Reason {
  absl::string_view name;
};

// These two also travel from the daemon, as the protocol says.
inline constexpr Reason kAboutModel{"about-model"};  // The text begins by naming the model.
inline constexpr Reason kReadOnly{"read-only"};      // The token or the daemon allows no write.

inline constexpr Reason kNoProgress{"no-progress"};  // A wait ran into its timeout.
inline constexpr Reason kNotServing{"not-serving"};  // The daemon is starting or stopping.
inline constexpr Reason kGpuMemoryRefused{"gpu-memory-refused"};

absl::Status Because(Reason reason, absl::Status error);
bool Has(const absl::Status& status, Reason reason);

// An error with another code and text, and the reasons of `cause`.
absl::Status Reworded(const absl::Status& cause, absl::StatusCode code, absl::string_view text);

// The names of its reasons, joined by commas, and the way back.
std::string ReasonsText(const absl::Status& status);
absl::Status WithReasons(absl::Status error, absl::string_view names);

}  // namespace ema

#endif  // EMA_COMMON_BASE_REASON_H_
