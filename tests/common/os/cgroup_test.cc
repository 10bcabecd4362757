#include "common/os/cgroup.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>

namespace ema {
namespace {

class CgroupTest : public testing::Test {
 protected:
  void SetUp() override { ASSERT_NE(mkdtemp(root.data()), nullptr); }
  void TearDown() override { std::filesystem::remove_all(root); }

  void Put(const std::string& file, const char* text) const {
    const std::filesystem::path path = root + file;
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path) << text << '\n';
  }

  std::string root = testing::TempDir() + "cgroups-XXXXXX";
};

TEST_F(CgroupTest, TheMemoryIsTheLeastLimitOfItsCgroupsAndThoseAbove) {
  const int64_t machine = MemoryOfThisProcess(root);
  Put("/proc/self/cgroup", "0::/job/step");
  Put("/sys/fs/cgroup/job/step/memory.max", "max");
  EXPECT_EQ(MemoryOfThisProcess(root), machine);
  Put("/sys/fs/cgroup/job/memory.max", "5000");
  EXPECT_EQ(MemoryOfThisProcess(root), 5000);

  Put("/proc/self/cgroup", "5:cpu:/job\n4:memory:/docker/name\n0::/");
  Put("/sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712");
  EXPECT_EQ(MemoryOfThisProcess(root), machine);
  Put("/sys/fs/cgroup/memory/memory.limit_in_bytes", "7000");
  EXPECT_EQ(MemoryOfThisProcess(root), 7000);
}

TEST_F(CgroupTest, WhatIsLeftIsTheLimitLessWhatIsUsedAndNotJustCached) {
  Put("/proc/self/cgroup", "0::/job/step");
  Put("/sys/fs/cgroup/job/step/memory.max", "max");
  EXPECT_TRUE(CheckCgroupMemory(1 << 30, root).ok());
  Put("/sys/fs/cgroup/job/memory.max", "5000");
  Put("/sys/fs/cgroup/job/memory.current", "4900");
  Put("/sys/fs/cgroup/job/memory.stat",
      "file 2300\nshmem 2000\ninactive_file 200\nactive_file 100");
  EXPECT_TRUE(CheckCgroupMemory(400, root).ok());
  EXPECT_THAT(std::string(CheckCgroupMemory(401, root).message()),
              testing::EndsWith("/sys/fs/cgroup/job/memory.max)"));

  Put("/proc/self/cgroup", "4:memory:/docker/name\n0::/");
  Put("/sys/fs/cgroup/memory/memory.limit_in_bytes", "7000");
  Put("/sys/fs/cgroup/memory/memory.usage_in_bytes", "7000");
  Put("/sys/fs/cgroup/memory/memory.stat", "inactive_file 50\ntotal_inactive_file 60");
  EXPECT_TRUE(CheckCgroupMemory(60, root).ok());
  EXPECT_TRUE(absl::IsResourceExhausted(CheckCgroupMemory(61, root)));
}

TEST_F(CgroupTest, TheCpusAreTheLeastQuotaRoundedUp) {
  const int machine = AvailableCpus(root);
  if (machine == 1) GTEST_SKIP() << "no quota is below one CPU";
  Put("/proc/self/cgroup", "0::/job/step");
  Put("/sys/fs/cgroup/job/step/cpu.max", "max 100000");
  EXPECT_EQ(AvailableCpus(root), machine);
  Put("/sys/fs/cgroup/job/cpu.max", "150000 100000");
  EXPECT_EQ(AvailableCpus(root), 2);
  Put("/sys/fs/cgroup/job/cpu.max", "50000 100000");
  EXPECT_EQ(AvailableCpus(root), 1);

  Put("/proc/self/cgroup", "5:cpu,cpuacct:/docker/name");
  Put("/sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000");
  Put("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1");
  EXPECT_EQ(AvailableCpus(root), machine);
  Put("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "100000");
  EXPECT_EQ(AvailableCpus(root), 1);
}

}  // namespace
}  // namespace ema
