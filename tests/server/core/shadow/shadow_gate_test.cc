#include "server/core/shadow/shadow_gate.h"

#include <gtest/gtest.h>

#include <atomic>
#include <thread>
#include <vector>

namespace ema {
namespace {

using Caller = ShadowGate::Caller;

// The thread sanitizer checks `turns`, which has no other guard.
TEST(ShadowGate, LetsATrainerThroughReadersThatNeverPause) {
  ShadowGate gate;
  std::atomic<bool> done = false;
  std::atomic<int64_t> reads = 0;
  int64_t turns = 0;
  std::vector<std::thread> readers(8);
  for (std::thread& reader : readers) {
    reader = std::thread([&] {
      while (!done) {
        const ShadowGate::Turn turn(gate, Caller::kReader);
        const int64_t before = turns;
        std::this_thread::yield();
        turns = before + 1;
        ++reads;
      }
    });
  }
  constexpr int kPushes = 200;
  for (int push = 0; push < kPushes; ++push) {
    for (const int64_t seen = reads; reads == seen;) std::this_thread::yield();
    const ShadowGate::Turn turn(gate, Caller::kTrainer);
    ++turns;
  }
  done = true;
  for (std::thread& reader : readers) reader.join();
  EXPECT_EQ(turns, reads + kPushes);
}

}  // namespace
}  // namespace ema
