#include "server/core/intake/borrow.h"

#include <gtest/gtest.h>

#include <array>
#include <chrono>
#include <thread>

namespace ema {
namespace {

class BorrowTest : public testing::Test {
 protected:
  static constexpr uint32_t kTicket = 7;

  Borrow Arrive(PushState state, std::function<bool()> is_abandoned = [] { return false; }) {
    trainer_.Open(state);
    return {memory_.data(), kTicket, std::move(is_abandoned)};
  }

  // The trainer's next push takes the word.
  void Reuse() { CommitWord(memory_.data(), kTicket + 1).Open(PushState::kConfirmed); }

  // Returns a loan to a trainer that answers once it has been read.
  void ReturnTo(const Borrow& borrow, PushState verdict) {
    const std::jthread trainer([&] {
      while (!trainer_.Advance(PushState::kRead, verdict)) {
        trainer_.WaitWhile(PushState::kLent, std::chrono::seconds(1));
      }
    });
    borrow.Return(/*await_verdict=*/true);
    EXPECT_EQ(trainer_.state(), verdict);
  }

  alignas(Borrow::kWordBytes) std::array<std::byte, Borrow::kWordBytes> memory_{};
  const CommitWord trainer_{memory_.data(), kTicket};
};

TEST_F(BorrowTest, WeightsWithNoWordAlwaysCount) {
  Borrow borrow;
  EXPECT_FALSE(borrow.arrived_lent() || borrow.arrived_revoked());
  EXPECT_TRUE(borrow.BeginForGood());
  borrow.NoteProgress();
  borrow.Return(true);
  EXPECT_TRUE(borrow.Commit());
  EXPECT_FALSE(borrow.IsRevoked());
}

TEST_F(BorrowTest, ACopyIsCommittedWithoutAVerdict) {
  Borrow borrow = Arrive(PushState::kConfirmed);
  EXPECT_FALSE(borrow.arrived_lent());
  borrow.Return(true);
  EXPECT_TRUE(borrow.Commit());
  EXPECT_FALSE(trainer_.Revoke());
}

TEST_F(BorrowTest, ALoanCountsOnlyOnceItsTrainerHasConfirmedIt) {
  Borrow borrow = Arrive(PushState::kLent);
  EXPECT_TRUE(borrow.arrived_lent());
  EXPECT_FALSE(borrow.Commit());
  ReturnTo(borrow, PushState::kConfirmed);
  EXPECT_TRUE(borrow.Commit());
  EXPECT_EQ(trainer_.state(), PushState::kCommitted);
}

TEST_F(BorrowTest, ALoanThatIsRevokedAfterItWasReadDoesNotCount) {
  Borrow borrow = Arrive(PushState::kLent);
  ReturnTo(borrow, PushState::kRevoked);
  EXPECT_FALSE(borrow.Commit());
  EXPECT_TRUE(borrow.IsRevoked());
}

TEST_F(BorrowTest, ATrainerThatHasGoneNeitherConfirmsNorRevokes) {
  int looks = 0;
  Borrow borrow = Arrive(PushState::kLent, [&] { return ++looks == 2; });
  borrow.Return(true);
  EXPECT_EQ(looks, 2);
  EXPECT_FALSE(borrow.Commit());
  EXPECT_FALSE(borrow.IsRevoked());
}

TEST_F(BorrowTest, WeightsOfNoUseAreReturnedWithoutAWait) {
  Arrive(PushState::kLent).Return(/*await_verdict=*/false);
  EXPECT_EQ(trainer_.state(), PushState::kRead);
}

TEST_F(BorrowTest, APushThatArrivedRevokedNeverCounts) {
  Borrow borrow = Arrive(PushState::kRevoked);
  EXPECT_TRUE(borrow.arrived_revoked());
  EXPECT_FALSE(borrow.BeginForGood());
  trainer_.Open(PushState::kConfirmed);  // Its weights were never read.
  EXPECT_FALSE(borrow.Commit());
}

TEST_F(BorrowTest, AWordThatHasGoneToAnotherPushIsLeftAlone) {
  Borrow borrow = Arrive(PushState::kConfirmed);
  Reuse();
  const auto before = memory_;
  borrow.Return(true);
  EXPECT_FALSE(borrow.Commit());
  EXPECT_EQ(memory_, before);
}

TEST_F(BorrowTest, AnUpdateInPlaceCommitsACopyFirstAndLeavesALoanLent) {
  EXPECT_TRUE(Arrive(PushState::kConfirmed).BeginForGood());
  EXPECT_EQ(trainer_.state(), PushState::kCommitted);
  EXPECT_TRUE(Arrive(PushState::kLent).BeginForGood());
  EXPECT_EQ(trainer_.state(), PushState::kLent);
}

TEST_F(BorrowTest, AStepStaysCommittedWhenItsWordIsUsedAgain) {
  Borrow borrow = Arrive(PushState::kConfirmed);
  ASSERT_TRUE(borrow.BeginForGood());
  Reuse();
  EXPECT_TRUE(borrow.Commit());
  EXPECT_FALSE(borrow.IsRevoked());
}

TEST_F(BorrowTest, ProgressReachesTheTrainer) {
  Arrive(PushState::kLent).NoteProgress();
  EXPECT_EQ(trainer_.progress(), 1);
}

}  // namespace

}  // namespace ema
