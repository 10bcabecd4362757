#ifndef EMA_SERVER_DAEMON_EXPIRY_LOG_H_
#define EMA_SERVER_DAEMON_EXPIRY_LOG_H_

#include <thread>

#include "server/rpc/connections/access.h"

namespace ema {

// Logs the certificates that have expired or are about to: now, and then once a day until the
// result is destroyed. `access` outlives that.
std::jthread StartExpiryLog(const Access& access);

}  // namespace ema

#endif  // EMA_SERVER_DAEMON_EXPIRY_LOG_H_
