#include "common/os/thread_pool.h"

#include <gtest/gtest.h>

#include <latch>

namespace ema {
namespace {

TEST(ThreadPool, RunsEachIndexOnceForSeveralCallersAtATime) {
  ThreadPool pool(3);
  std::vector<std::jthread> callers(4);
  for (std::jthread& caller : callers) {
    caller = std::jthread([&] {
      for (size_t count = 0; count < 200; ++count) {
        std::vector<int> calls(count);
        pool.ParallelFor(count, [&](size_t index) { ++calls[index]; });
        ASSERT_EQ(calls, std::vector<int>(count, 1));
      }
    });
  }
}

TEST(ThreadPool, SharesOneLoopAmongAllItsThreads) {
  ThreadPool pool(3);
  std::latch all_inside(3);
  std::vector<std::thread::id> ids(3);
  pool.ParallelFor(3, [&](size_t index) {
    ids[index] = std::this_thread::get_id();
    all_inside.arrive_and_wait();
  });
  EXPECT_TRUE(ids[0] != ids[1] && ids[1] != ids[2] && ids[0] != ids[2]);
}

}  // namespace
}  // namespace ema
