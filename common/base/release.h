// Which release of ema-sidecar this is.

#ifndef EMA_COMMON_BASE_RELEASE_H_
#define EMA_COMMON_BASE_RELEASE_H_

namespace ema {

// Each side names its release in this field of a call's metadata. Neither needs the other to.
inline constexpr const char* kReleaseField = "ema-release";

// As in "1.2.3".
const char* Release();

}  // namespace ema

#endif  // EMA_COMMON_BASE_RELEASE_H_
