#include "common/os/cgroup.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>
#include <thread>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "common/os/memfd.h"

namespace ema {
namespace {

namespace fs = std::filesystem;

// A limit on any cgroup above applies too. In a container, only the top of the path is there.
std::vector<fs::path> FoldersOf(const fs::path& root, const std::string& controller) {
  std::vector<fs::path> folders;
  std::ifstream cgroups(root / "proc/self/cgroup");
  for (std::string line; std::getline(cgroups, line);) {
    // The hierarchy's number, its controllers, which v2 leaves empty, and the path.
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    const bool is_v2 = fields[1].empty();
    if (!is_v2 && !absl::StrContains("," + fields[1] + ",", "," + controller + ",")) continue;
    const fs::path mount = root / "sys/fs/cgroup" / (is_v2 ? "" : controller);
    for (fs::path path = fs::path(fields[2]).relative_path();; path = path.parent_path()) {
      folders.push_back(mount / path);
      if (path.empty()) break;
    }
  }
  return folders;
}

// What a version of cgroups calls things. `cache` are keys of memory.stat.
struct MemoryFiles {
  const char* limit;
  const char* usage;
  std::array<const char*, 3> cache;
};
constexpr std::array<MemoryFiles, 2> kMemoryFiles = {{
    {"memory.max", "memory.current", {"active_file", "inactive_file", "slab_reclaimable"}},
    {"memory.limit_in_bytes",
     "memory.usage_in_bytes",
     {"total_active_file", "total_inactive_file", ""}},
}};

int64_t CachedBytes(const fs::path& folder, const MemoryFiles& files) {
  std::ifstream stat(folder / "memory.stat");
  int64_t cached = 0;
  std::string key;
  for (uint64_t bytes = 0; stat >> key >> bytes;) {
    if (std::ranges::count(files.cache, key) > 0) cached += static_cast<int64_t>(bytes);
  }
  return cached;
}

}  // namespace

int64_t MemoryOfThisProcess(const std::string& root) {
  int64_t bytes = sysconf(_SC_PHYS_PAGES) * PageSize();
  for (const fs::path& folder : FoldersOf(root, "memory")) {
    for (const MemoryFiles& files : kMemoryFiles) {
      int64_t limit = 0;
      if (std::ifstream(folder / files.limit) >> limit) bytes = std::min(bytes, limit);
    }
  }
  return bytes;
}

absl::Status CheckCgroupMemory(int64_t bytes, const std::string& root) {
  for (const fs::path& folder : FoldersOf(root, "memory")) {
    for (const MemoryFiles& files : kMemoryFiles) {
      int64_t limit = 0;
      int64_t used = 0;
      if (!(std::ifstream(folder / files.limit) >> limit)) continue;
      std::ifstream(folder / files.usage) >> used;
      if (bytes <= limit - used) continue;  // The statistics are slow to read.
      used -= std::min(used, CachedBytes(folder, files));
      if (bytes <= limit - used) continue;
      return absl::ResourceExhaustedError(
          absl::StrCat("it needs ", bytes, " bytes of memory, and ", used,
                       " are in use in the cgroup; the limit is ", limit, " (",
                       (folder / files.limit).string(), ")"));
    }
  }
  return absl::OkStatus();
}

int AvailableCpus(const std::string& root) {
  cpu_set_t allowed;
  int64_t cpus = sched_getaffinity(0, sizeof(allowed), &allowed) == 0
                     ? CPU_COUNT(&allowed)
                     : std::max(1U, std::thread::hardware_concurrency());
  for (const fs::path& folder : FoldersOf(root, "cpu")) {
    int64_t quota = 0;
    int64_t period = 0;
    if (!(std::ifstream(folder / "cpu.max") >> quota >> period)) {
      std::ifstream(folder / "cpu.cfs_quota_us") >> quota;
      std::ifstream(folder / "cpu.cfs_period_us") >> period;
    }
    if (quota > 0 && period > 0) cpus = std::min(cpus, (quota - 1) / period + 1);
  }
  return static_cast<int>(cpus);
}

}  // namespace ema
