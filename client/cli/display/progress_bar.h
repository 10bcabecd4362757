#ifndef EMA_CLIENT_CLI_DISPLAY_PROGRESS_BAR_H_
#define EMA_CLIENT_CLI_DISPLAY_PROGRESS_BAR_H_

#include <cstdint>
#include <optional>

#include "common/base/stopwatch.h"

namespace ema {

// One line on stderr, if that is a terminal and the transfer is large or slow. It is wiped when the
// transfer ends. For one thread.
class ProgressBar {
 public:
  // As ClientOptions::on_progress.
  void Update(int64_t done_bytes, int64_t total_bytes);

  // Call it before printing why a transfer has stopped short.
  void Wipe();

 private:
  struct Stage {
    Stopwatch time;
    int64_t first_bytes = 0;
    int64_t last_bytes = 0;
    std::optional<Stopwatch> drawn;
  };

  std::optional<Stage> stage_;
};

}  // namespace ema

#endif  // EMA_CLIENT_CLI_DISPLAY_PROGRESS_BAR_H_
