#include "client/cli/display/progress_bar.h"

#include <unistd.h>

#include <algorithm>
#include <iostream>
#include <string>

#include "absl/strings/str_format.h"
#include "client/cli/display/terminal.h"
#include "common/base/units.h"

namespace ema {
namespace {

// Below both of these, a bar would only flicker.
constexpr int64_t kLargeBytes = int64_t{32} << 20;
constexpr double kSlowSeconds = 0.5;
constexpr double kRedrawSeconds = 0.1;
constexpr int kMostBarColumns = 30;

std::string BarText(int64_t done, int64_t total, double bytes_per_second, int columns) {
  const double fraction = static_cast<double>(done) / static_cast<double>(total);
  std::string text = absl::StrFormat("%3d%%  %s of %s", static_cast<int>(100 * fraction),
                                     BytesText(done), BytesText(total));
  if (bytes_per_second >= 1) {
    absl::StrAppendFormat(&text, "  %s/s  %.0f s left",
                          BytesText(static_cast<int64_t>(bytes_per_second)),
                          static_cast<double>(total - done) / bytes_per_second);
  }
  const int width = std::min(columns / 4, kMostBarColumns);
  std::string bar(static_cast<size_t>(fraction * width), '#');
  bar.resize(width, '.');
  // A line that wraps could not be written over.
  return absl::StrFormat("[%s] %s", bar, text).substr(0, columns - 1);
}

}  // namespace

void ProgressBar::Update(int64_t done_bytes, int64_t total_bytes) {
  if (done_bytes >= total_bytes) return Wipe();
  if (!stage_ || done_bytes < stage_->last_bytes) {
    Wipe();
    stage_ = Stage{.first_bytes = done_bytes};
  }
  stage_->last_bytes = done_bytes;
  const double seconds = stage_->time.Seconds();
  const bool due = stage_->drawn ? stage_->drawn->Seconds() >= kRedrawSeconds
                                 : total_bytes >= kLargeBytes || seconds >= kSlowSeconds;
  if (!due || !IsTerminal(STDERR_FILENO)) return;
  stage_->drawn.emplace();
  const double rate = static_cast<double>(done_bytes - stage_->first_bytes) / seconds;
  std::cerr << "\r" + BarText(done_bytes, total_bytes, rate, SizeOf(STDERR_FILENO).columns) +
                   kEraseToEnd;
}

void ProgressBar::Wipe() {
  if (stage_ && stage_->drawn) std::cerr << '\r' << kEraseToEnd;
  stage_.reset();
}

}  // namespace ema
