#include "common/base/release.h"

namespace ema {

const char* Release() { return EMA_VERSION; }

}  // namespace ema
