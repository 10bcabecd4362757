#ifndef EMA_COMMON_BASE_RANDOM_ID_H_
#define EMA_COMMON_BASE_RANDOM_ID_H_

#include <cstdint>
#include <random>

namespace ema {

// Never 0, and in practice never the same twice, also across restarts.
inline uint64_t RandomId() {
  std::random_device device;
  return std::uniform_int_distribution<uint64_t>(1)(device);
}

}  // namespace ema

#endif  // EMA_COMMON_BASE_RANDOM_ID_H_
