#include "server/core/shadow/shadow_gate.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <fstream>
#include <functional>
#include <future>
#include <list>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "common/base/stopwatch.h"

namespace ema {
namespace {

using Caller = ShadowGate::Caller;

// A thread that is stuck at the gate cannot be joined, so that ends the program.
void Await(const char* what, const std::function<bool()>& condition) {
  for (const Stopwatch waited; !condition();
       std::this_thread::sleep_for(std::chrono::microseconds(50))) {
    if (waited.Seconds() < 10) continue;
    ADD_FAILURE() << "it never happened that " << what;
    std::abort();
  }
}

// A thread that takes one turn, and keeps it until it is told to leave.
class Visitor {
 public:
  // Returns once it is inside, or waits at the gate.
  Visitor(ShadowGate& gate, Caller caller)
      : thread_([this, &gate, caller] {
          id_ = gettid();
          const ShadowGate::Turn turn(gate, caller);
          inside_ = true;
          may_leave_.wait();
          inside_ = false;
        }) {
    Await("a visitor came to the gate", [&] { return id_ != 0 && IsAsleep(); });
  }
  ~Visitor() { Leave(); }

  bool inside() const { return inside_; }

  void Leave() {
    if (!thread_.joinable()) return;
    Await("a visitor got in", [&] { return inside(); });
    leave_.set_value();
    thread_.join();
  }

 private:
  bool IsAsleep() const {
    std::string stat;
    std::getline(std::ifstream("/proc/self/task/" + std::to_string(id_) + "/stat"), stat);
    return stat.find(") S ") != std::string::npos;
  }

  std::atomic<pid_t> id_ = 0;
  std::atomic<bool> inside_ = false;
  std::promise<void> leave_;
  const std::future<void> may_leave_ = leave_.get_future();
  std::thread thread_;
};

// Waits until one of them is inside.
std::list<Visitor>::iterator NextOf(std::list<Visitor>& visitors) {
  auto next = visitors.end();
  Await("the gate let somebody in", [&] {
    return (next = std::ranges::find_if(visitors, &Visitor::inside)) != visitors.end();
  });
  return next;
}

TEST(ShadowGate, KeepsEveryoneOutUntilTheTurnHasEnded) {
  for (const Caller first : {Caller::kTrainer, Caller::kReader}) {
    for (const Caller second : {Caller::kTrainer, Caller::kReader}) {
      ShadowGate gate;
      Visitor one(gate, first);
      Await("the first got in", [&] { return one.inside(); });
      const Visitor other(gate, second);
      EXPECT_FALSE(other.inside());
      one.Leave();
    }
  }
}

// Which thread wakes first is the scheduler's choice, so one round would prove little.
TEST(ShadowGate, LetsEveryTrainerInBeforeTheReadersThatWaitAndThenThoseOneByOne) {
  for (int round = 0; round < 20 && !HasFailure(); ++round) {
    ShadowGate gate;
    std::optional<ShadowGate::Turn> first(std::in_place, gate, Caller::kReader);
    std::list<Visitor> waiting;
    for (int i = 0; i < 3; ++i) waiting.emplace_back(gate, Caller::kReader);
    const Visitor* const one = &waiting.emplace_back(gate, Caller::kTrainer);
    const Visitor* const other = &waiting.emplace_back(gate, Caller::kTrainer);
    waiting.emplace_back(gate, Caller::kReader);
    first.reset();
    for (int turn = 0; !waiting.empty(); ++turn) {
      const auto next = NextOf(waiting);
      EXPECT_EQ(&*next == one || &*next == other, turn < 2) << "turn " << turn;
      EXPECT_EQ(std::ranges::count_if(waiting, &Visitor::inside), 1);
      waiting.erase(next);
    }
  }
}

// The one that has just left is running, and the trainer has yet to wake up.
TEST(ShadowGate, AReaderThatComesStraightBackGoesBehindTheTrainer) {
  for (int round = 0; round < 20 && !HasFailure(); ++round) {
    ShadowGate gate;
    std::optional<ShadowGate::Turn> reader(std::in_place, gate, Caller::kReader);
    Visitor trainer(gate, Caller::kTrainer);
    std::atomic<bool> has_been = false;
    const std::jthread host([&] {
      Await("the trainer got in", [&] { return trainer.inside(); });
      has_been = true;
      trainer.Leave();
    });
    reader.emplace(gate, Caller::kReader);
    EXPECT_TRUE(has_been);
    reader.reset();
  }
}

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
