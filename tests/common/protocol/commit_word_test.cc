#include "common/protocol/commit_word.h"

#include <gtest/gtest.h>

#include <array>
#include <barrier>
#include <thread>
#include <vector>

namespace ema {
namespace {

struct alignas(CommitWord::kBytes) Memory {
  std::array<std::byte, CommitWord::kBytes> bytes{};
};

TEST(CommitWord, ExactlyOneOfCommitAndRevokeWins) {
  constexpr uint32_t kRaces = 5000;
  Memory memory;
  std::barrier together(2);
  std::vector<char> committed(kRaces);
  std::thread daemon([&] {
    for (uint32_t race = 0; race < kRaces; ++race) {
      together.arrive_and_wait();
      committed[race] = CommitWord(memory.bytes.data(), race)
                            .Advance(PushState::kConfirmed, PushState::kCommitted);
      together.arrive_and_wait();
    }
  });
  for (uint32_t race = 0; race < kRaces; ++race) {
    const CommitWord word(memory.bytes.data(), race);
    word.Open(PushState::kConfirmed);
    together.arrive_and_wait();
    const bool revoked = word.Revoke();
    together.arrive_and_wait();
    EXPECT_NE(revoked, committed[race] != 0);
  }
  daemon.join();
}

TEST(CommitWord, APushWhoseWordWasReusedCannotCommitOrDisturbTheNext) {
  Memory memory;
  const CommitWord stale(memory.bytes.data(), 7);
  const CommitWord next(memory.bytes.data(), 8);
  stale.Open(PushState::kConfirmed);
  next.Open(PushState::kConfirmed);
  EXPECT_EQ(stale.state(), PushState::kRevoked);
  EXPECT_FALSE(stale.Advance(PushState::kConfirmed, PushState::kCommitted));
  EXPECT_TRUE(stale.Revoke());
  EXPECT_EQ(next.state(), PushState::kConfirmed);
}

}  // namespace
}  // namespace ema
