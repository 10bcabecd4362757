// A loan against a stand-in for the daemon, which moves the word as the protocol lets a daemon.

#include "client/cpp/lending/loan.h"

#include <gmock/gmock.h>

#include <atomic>
#include <barrier>
#include <future>
#include <map>
#include <thread>

#include "common/base/stopwatch.h"

namespace ema {
namespace {

void AwaitVerdict(const Loan& loan) { loan.AwaitVerdict(); }
void CommitForDaemon(const Loan& loan) { loan.CommitForDaemon(); }

using enum PushState;
using Reader = Loan::Reader;
using std::chrono_literals::operator""ms;

constexpr uint32_t kTicket = 7;
constexpr int kRaces = 3000;

class LoanTest : public testing::Test {
 protected:
  Loan LoanIn(PushState state, Reader reader = Reader::kDaemon) const {
    Loan loan(slot_, kTicket, reader);
    word_.Open(state);
    return loan;
  }

  // By the state that `action` finds, the one that it leaves.
  void ExpectMoves(const std::function<void(const Loan&)>& action,
                   const std::map<PushState, PushState>& moves,
                   Reader reader = Reader::kDaemon) const {
    for (const auto& [from, to] : moves) {
      action(LoanIn(from, reader));
      EXPECT_EQ(word_.state(), to) << "from state " << static_cast<int>(from);
    }
  }

  // Whether it has committed. It spins, to be as close behind the trainer as can be.
  bool PlayDaemon() const {
    word_.Advance(kLent, kRead);
    while (word_.state() == kRead) std::this_thread::yield();
    return word_.Advance(kConfirmed, kCommitted);
  }

  // Starts both at once on each of many new loans, and calls `check` when both have returned.
  void Race(const std::function<void(const Loan&)>& one,
            const std::function<void(const Loan&)>& other,
            const std::function<void(const Loan&)>& check,
            Reader reader = Reader::kSideStream) const {
    std::optional<Loan> loan;
    std::barrier both(2);
    // A barrier wakes its threads microseconds apart, and the races are nanoseconds wide.
    std::atomic<int> ready = 0;
    const auto start = [&](int round, int delay) {
      both.arrive_and_wait();
      ++ready;
      for (const Stopwatch spin; ready < 2 * (round + 1) && spin.Seconds() < 50e-6;) {
      }
      for (std::atomic<int> left = delay; left > 0;) --left;
    };
    const std::jthread second([&] {
      for (int i = 0; i < kRaces; ++i) {
        start(i, i % 16);
        other(*loan);
        both.arrive_and_wait();
      }
    });
    for (int i = 0; i < kRaces; ++i) {
      loan.emplace(slot_, kTicket, reader);
      start(i, i / 16 % 16);
      one(*loan);
      both.arrive_and_wait();
      if (!HasFailure()) check(*loan);
    }
  }

  const std::shared_ptr<const Slot> slot_ = Slot::Create({}).value();
  const CommitWord word_{slot_->mapping.data(), kTicket};
  const Patience interrupted_{kForever, [] { return absl::CancelledError("Ctrl-C"); }};
};

TEST_F(LoanTest, BeginsLentUnlessNobodyReadsTheLiveWeights) {
  for (const Reader reader :
       {Reader::kNobody, Reader::kSideStream, Reader::kSender, Reader::kDaemon}) {
    const Loan loan(slot_, kTicket, reader);
    EXPECT_EQ(word_.state(), reader == Reader::kNobody ? kConfirmed : kLent);
  }
}

TEST_F(LoanTest, TellsItsState) {
  for (const PushState state : {kLent, kRead, kConfirmed, kCommitted, kRevoked}) {
    const Loan loan = LoanIn(state);
    EXPECT_EQ(loan.awaits_verdict(), state == kRead);
    EXPECT_EQ(loan.is_committed(), state == kCommitted);
    EXPECT_EQ(loan.is_revoked(), state == kRevoked);
  }
}

TEST_F(LoanTest, IsConfirmedOnlyBeforeItsVerdict) {
  ExpectMoves(&Loan::Confirm, {{kLent, kConfirmed},
                               {kRead, kConfirmed},
                               {kConfirmed, kConfirmed},
                               {kCommitted, kCommitted},
                               {kRevoked, kRevoked}});
}

TEST_F(LoanTest, IsRevokedUntilItIsCommittedAndSaysSoOnce) {
  for (const PushState state : {kLent, kRead, kConfirmed, kCommitted, kRevoked}) {
    EXPECT_EQ(LoanIn(state).Revoke(), state != kCommitted && state != kRevoked);
    EXPECT_EQ(word_.state(), state == kCommitted ? kCommitted : kRevoked);
  }
}

TEST_F(LoanTest, TheTrainerWaitsOnlyWhileAThreadReadsItsWeights) {
  for (const Reader reader : {Reader::kSideStream, Reader::kSender, Reader::kDaemon}) {
    for (const PushState state : {kLent, kRead, kConfirmed, kCommitted, kRevoked}) {
      EXPECT_EQ(absl::IsCancelled(LoanIn(state, reader).AwaitRead(interrupted_)),
                state == kLent && reader != Reader::kSideStream);
      EXPECT_EQ(word_.state(), state);
    }
  }
}

TEST_F(LoanTest, TheTrainersWaitEndsWithTheReadOrWithARevoke) {
  for (const PushState end : {kRead, kRevoked}) {
    const Loan loan = LoanIn(kLent);
    auto waited = std::async(std::launch::async, [&] { return loan.AwaitRead({10}); });
    EXPECT_EQ(waited.wait_for(2 * kWaitSlice), std::future_status::timeout);
    word_.Advance(kLent, end);
    EXPECT_EQ(waited.get(), absl::OkStatus());
  }
}

TEST_F(LoanTest, TheSenderWaitsForTheVerdictAndCommitsOnlyForADeadDaemon) {
  for (const bool commits : {false, true}) {
    for (const bool confirms : {false, true}) {
      const Loan loan = LoanIn(kLent);
      auto sender = std::async(std::launch::async, commits ? CommitForDaemon : AwaitVerdict, loan);
      EXPECT_EQ(loan.AwaitRead({2}), absl::OkStatus());
      EXPECT_EQ(sender.wait_for(20ms), std::future_status::timeout);
      confirms ? loan.Confirm() : static_cast<void>(loan.Revoke());
      sender.get();
      EXPECT_EQ(word_.state(), confirms ? (commits ? kCommitted : kConfirmed) : kRevoked);
    }
  }
}

TEST_F(LoanTest, AVerdictThatCameFirstIsNotWaitedFor) {
  ExpectMoves(AwaitVerdict,
              {{kConfirmed, kConfirmed}, {kCommitted, kCommitted}, {kRevoked, kRevoked}});
  ExpectMoves(&Loan::CommitForDaemon,
              {{kConfirmed, kCommitted}, {kCommitted, kCommitted}, {kRevoked, kRevoked}});
}

TEST_F(LoanTest, LiveWeightsGoToTheNextDaemonOnlyWhileTheTrainerStillWaits) {
  for (const PushState state : {kLent, kRead, kConfirmed, kCommitted, kRevoked}) {
    EXPECT_EQ(LoanIn(state).Reopen(), state == kLent);
    EXPECT_EQ(word_.state(), state);
  }
}

TEST_F(LoanTest, ACopyGoesToTheNextDaemonUnlessItWasRevoked) {
  for (const Reader reader : {Reader::kNobody, Reader::kSideStream, Reader::kSender}) {
    for (const PushState state : {kLent, kRead, kConfirmed, kCommitted, kRevoked}) {
      EXPECT_EQ(LoanIn(state, reader).Reopen(), state != kRevoked);
      EXPECT_EQ(word_.state(), state == kCommitted ? kConfirmed : state);
    }
  }
}

TEST_F(LoanTest, OneWhoseSlotHasGoneOnCannotTouchTheNext) {
  const Loan old(slot_, kTicket - 1, Reader::kSideStream);
  EXPECT_FALSE(old.is_revoked());
  const auto all = [&](const Loan& /*next*/) {
    EXPECT_TRUE(old.is_revoked());
    old.Confirm();
    old.CommitForDaemon();
    EXPECT_FALSE(old.Reopen());
    EXPECT_FALSE(old.Revoke());
  };
  ExpectMoves(all,
              {{kLent, kLent}, {kRead, kRead}, {kConfirmed, kConfirmed}, {kCommitted, kCommitted}});
}

TEST_F(LoanTest, ADaemonMakesProgressWhileItCountsOrWaitsForTheVerdict) {
  word_.NoteProgress();
  const std::function<bool()> made_progress = LoanIn(kLent).WatchProgress();
  EXPECT_FALSE(made_progress());
  word_.NoteProgress();
  EXPECT_TRUE(made_progress());
  EXPECT_FALSE(made_progress());
  word_.Advance(kLent, kRead);
  EXPECT_TRUE(made_progress());
  word_.Advance(kRead, kConfirmed);
  EXPECT_FALSE(made_progress());
}

TEST_F(LoanTest, AConfirmationIsNotLostToTheEndOfTheRead) {
  Race(
      &Loan::Confirm, [&](const Loan& /*loan*/) { word_.Advance(kLent, kRead); },
      [&](const Loan& /*loan*/) { ASSERT_EQ(word_.state(), kConfirmed); });
}

TEST_F(LoanTest, AConfirmationNeverUndoesARevoke) {
  Race(&Loan::Confirm, &Loan::Revoke, [](const Loan& loan) { ASSERT_TRUE(loan.is_revoked()); });
}

TEST_F(LoanTest, ALoanThatIsRevokedInsteadOfConfirmedIsNeverCommitted) {
  Race(
      &Loan::Revoke, [&](const Loan& /*loan*/) { ASSERT_FALSE(PlayDaemon()); },
      [](const Loan& loan) { ASSERT_TRUE(loan.is_revoked()); });
}

TEST_F(LoanTest, OfARevokeAndTheDaemonsCommitJustOneWinsAndBothKnowWhich) {
  bool revoked = false;
  bool committed = false;
  Race([&](const Loan& loan) { revoked = loan.Revoke(); },
       [&](const Loan& /*loan*/) { committed = word_.Advance(kConfirmed, kCommitted); },
       [&](const Loan& loan) {
         ASSERT_NE(revoked, committed);
         ASSERT_EQ(loan.is_committed(), committed);
       },
       Reader::kNobody);
}

}  // namespace
}  // namespace ema
