#include "server/compute/memory_budget.h"

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "common/memfd.h"

namespace ema {
namespace {

namespace fs = std::filesystem;

// The kernel does not announce that a reader has let go.
constexpr std::chrono::milliseconds kSweepInterval(500);

// A limit on any cgroup above applies too. In a container, only the top of the path is there.
int64_t LeastLimit(const fs::path& mount, const fs::path& cgroup, const char* file) {
  int64_t least = MemoryBudget::kUnlimited;
  for (fs::path path = cgroup.relative_path();; path = path.parent_path()) {
    int64_t limit = 0;
    if (std::ifstream(mount / path / file) >> limit) least = std::min(least, limit);
    if (path.empty()) return least;
  }
}

}  // namespace

MemoryBudget::MemoryBudget(int64_t bytes)
    : bytes_(bytes), thread_([this] { SweepUntilStopped(); }) {}

MemoryBudget::~MemoryBudget() {
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
  }
  changed_.NotifyAll();
  thread_.join();
}

absl::StatusOr<Claim> MemoryBudget::Reserve(int64_t bytes) {
  if (Claim claim = bytes_.TryTake(bytes)) return claim;
  Sweep();
  if (Claim claim = bytes_.TryTake(bytes)) return claim;
  return absl::ResourceExhaustedError(absl::StrCat(
      bytes > 0 ? absl::StrCat("it needs ", bytes, " bytes of memory, and ") : "", bytes_.used(),
      " bytes are in use; the limit is ", limit(), " (emad --max-memory)"));
}

void MemoryBudget::AddLease(std::function<bool()> is_held) {
  const MutexLock lock(mutex_);
  if (leases_.empty()) changed_.NotifyAll();
  leases_.push_back(std::move(is_held));
}

void MemoryBudget::Sweep() {
  const MutexLock one_at_a_time(sweeping_);
  std::list<std::function<bool()>> ended;  // Their memory is freed after the lock is released.
  const MutexLock lock(mutex_);
  for (auto next = leases_.begin(); next != leases_.end();) {
    const auto lease = next++;
    if (!(*lease)()) ended.splice(ended.end(), leases_, lease);
  }
}

void MemoryBudget::SweepUntilStopped() {
  while (true) {
    {
      const MutexLock lock(mutex_);
      while (leases_.empty() && !stopping_) changed_.Wait(mutex_);
      if (stopping_) return;
      changed_.WaitFor(mutex_, kSweepInterval);
    }
    Sweep();
  }
}

int64_t MemoryOfThisProcess(const std::string& root) {
  int64_t bytes = sysconf(_SC_PHYS_PAGES) * PageSize();
  const fs::path mounts = fs::path(root) / "sys/fs/cgroup";
  std::ifstream cgroups(fs::path(root) / "proc/self/cgroup");
  for (std::string line; std::getline(cgroups, line);) {
    // The hierarchy's number, its controllers, which v2 leaves empty, and the path.
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    if (fields[1].empty()) {
      bytes = std::min(bytes, LeastLimit(mounts, fields[2], "memory.max"));
    } else if (absl::StrContains("," + fields[1] + ",", ",memory,")) {
      bytes = std::min(bytes, LeastLimit(mounts / "memory", fields[2], "memory.limit_in_bytes"));
    }
  }
  return bytes;
}

}  // namespace ema
