#include "server/storage/files/disk_watch.h"

#include <set>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/base/text.h"
#include "common/base/units.h"
#include "server/log/log.h"

namespace ema {
namespace {

constexpr double kLongestWaitSeconds = 0.25;
// The time between two looks, for each second that one takes.
constexpr double kRestFactor = 1000;

// Without its other folders, since it may be one that holds a data set too.
int64_t SizeOf(const StateFolder& state) {
  FileSystem& files = state.files();
  std::set<uint64_t> counted;
  int64_t bytes = BytesUnder(files, state.models_path(), counted);
  for (const std::string& name : files.List(state.path()).value_or(std::vector<std::string>())) {
    const FileInfo info = files.Stat(absl::StrCat(state.path(), "/", name)).value_or(FileInfo());
    if (!info.is_folder) bytes += info.bytes;
  }
  return bytes;
}

}  // namespace

void DiskWatch::Look() {
  {
    const MutexLock lock(mutex_);
    if (look_seconds_ > kLongestWaitSeconds) return;
  }
  Measure();
}

void DiskWatch::LookIfDue() {
  {
    const MutexLock lock(mutex_);
    if (since_look_ && since_look_->Seconds() < kRestFactor * look_seconds_) return;
  }
  Measure();
}

void DiskWatch::Measure() {
  const Stopwatch time;
  const std::string text = Judge(SizeOf(state_));
  {
    const MutexLock lock(mutex_);
    since_look_.emplace();
    look_seconds_ = time.Seconds();
    if (!std::exchange(warning_, text).empty() || text.empty()) return;
  }
  Log(LogLevel::kWarning, "disk_filling", {{"warning", text}});
}

std::string DiskWatch::Judge(int64_t bytes) const {
  const DiskSpace space = state_.files().SpaceAt(state_.path()).value_or(DiskSpace());
  const bool is_full = space.free_bytes < space.total_bytes / 100 * limits_.free_percent;
  if (!is_full && bytes <= limits_.bytes) return "";
  return absl::StrCat(
      "the state folder ", Printable(state_.path()), " holds ", BytesText(bytes),
      is_full ? absl::StrCat(", and its disk has only ", BytesText(space.free_bytes), " of ",
                             BytesText(space.total_bytes), " free (emad --warn-free-percent)")
              : absl::StrCat(", which is over ", BytesText(limits_.bytes), " (emad --warn-size)"),
      "; `emactl prune` lists the runs that can go");
}

std::string DiskWatch::warning() const {
  const MutexLock lock(mutex_);
  return warning_;
}

}  // namespace ema
