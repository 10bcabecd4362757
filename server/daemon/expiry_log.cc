#include "server/daemon/expiry_log.h"

#include <condition_variable>
#include <mutex>

#include "server/log/log.h"

namespace ema {
namespace {

void LogExpiry(const Access& access) {
  for (const std::string& warning : access.ExpiryWarnings()) {
    Log(LogLevel::kWarning, "certificate_expiry", {{"warning", warning}});
  }
}

}  // namespace

std::jthread StartExpiryLog(const Access& access) {
  if (!access.uses_tls()) return {};
  LogExpiry(access);
  return std::jthread([&access](const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any stopped;
    while (
        !stopped.wait_for(lock, stop, kExpiryCheckPeriod, [&] { return stop.stop_requested(); })) {
      LogExpiry(access);
    }
  });
}

}  // namespace ema
