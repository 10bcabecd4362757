// The queue and the connection's state, with the test in the place of both threads.

#include "client/cpp/session/job_queue.h"

#include <gmock/gmock.h>

#include <future>
#include <thread>

namespace ema {
namespace {

using enum ConnectionState;
using std::chrono_literals::operator""ms;
using std::chrono_literals::operator""s;

class JobQueueTest : public testing::Test {
 protected:
  // In a slot of its own.
  Loan Push(int64_t step) {
    Loan loan(Slot::Create({}).value(), 1, Loan::Reader::kDaemon);
    queue_.Submit(PushJob{{nullptr, loan}, {{step}}});
    return loan;
  }

  // -1 if there is no job.
  int64_t NextStep() {
    const Job* job = queue_.Next(0ms);
    return job == nullptr ? -1 : std::get<PushJob>(*job).header.step;
  }

  const absl::Status hung_ = absl::UnavailableError("hung");
  const absl::Status deleted_ = absl::NotFoundError("deleted");
  JobQueue queue_;
};

TEST_F(JobQueueTest, GivesEachKindOfJobInOrderAndKeepsItUntilItIsPopped) {
  Push(1);
  queue_.Submit(SkipJob{});
  queue_.Submit(RepeatJob{});
  queue_.Submit(CheckJob{});
  queue_.Submit(FreeJob{});
  for (size_t kind = 0; kind < std::variant_size_v<Job>; ++kind) {
    const Job* job = queue_.Next(0ms);
    ASSERT_NE(job, nullptr);
    EXPECT_EQ(job->index(), kind);
    EXPECT_EQ(queue_.Next(0ms), job);
    EXPECT_TRUE(queue_.IsPending(nullptr));
    queue_.Pop();
  }
  EXPECT_EQ(queue_.Next(0ms), nullptr);
  EXPECT_FALSE(queue_.IsPending(nullptr));
}

TEST_F(JobQueueTest, ASlotIsFreeOnceItsOwnJobIsDone) {
  const Loan first = Push(1);
  const Loan second = Push(2);
  EXPECT_TRUE(queue_.IsPending(second.slot().get()));
  auto waited =
      std::async(std::launch::async, [&] { return queue_.AwaitDone(first.slot().get(), {2}); });
  EXPECT_EQ(waited.wait_for(2 * kWaitSlice), std::future_status::timeout);
  queue_.Pop();
  EXPECT_EQ(waited.get(), absl::OkStatus());
  EXPECT_TRUE(
      absl::IsCancelled(queue_.AwaitDone(nullptr, {2, [] { return absl::CancelledError(""); }})));
}

TEST_F(JobQueueTest, ALoanEndsWithItsJob) {
  const Loan unconfirmed = Push(1);
  const Loan applied = Push(2);
  queue_.Pop();
  EXPECT_TRUE(unconfirmed.is_revoked());
  applied.Confirm();
  applied.CommitForDaemon();
  queue_.Pop();
  EXPECT_TRUE(applied.is_committed());
}

TEST(ConnectionState, FollowsTheCodeOfAFailure) {
  using Code = absl::StatusCode;
  for (const auto& [code, state] : {std::pair(Code::kUnavailable, kOutage),
                                    {Code::kNotFound, kRunLost},
                                    {Code::kPermissionDenied, kRunLost},
                                    {Code::kResourceExhausted, kUp},
                                    {Code::kInvalidArgument, kUp},
                                    {Code::kCancelled, kUp}}) {
    JobQueue queue;
    const absl::Status failure(code, "why");
    queue.Fail(failure);
    EXPECT_EQ(queue.state(), state) << failure;
    EXPECT_EQ(queue.TakeReport().new_failure, failure);
    const JobQueue::Report again = queue.TakeReport();
    EXPECT_EQ(again.new_failure, absl::OkStatus());
    EXPECT_EQ(again.lasting_failure, state == kUp ? absl::OkStatus() : failure);
  }
}

TEST_F(JobQueueTest, AFailureOfOneJobLeavesTheNext) {
  Push(1);
  const Loan next = Push(2);
  queue_.Fail(absl::ResourceExhaustedError("full"));
  queue_.Pop();
  EXPECT_EQ(NextStep(), 2);
  EXPECT_FALSE(next.is_revoked());
}

TEST_F(JobQueueTest, AnOutageDropsEveryJobUntilItEnds) {
  Push(1);
  const Loan queued = Push(2);
  queue_.Fail(hung_);
  queue_.Pop();
  EXPECT_TRUE(queued.is_revoked());
  EXPECT_TRUE(Push(3).is_revoked());
  EXPECT_FALSE(queue_.IsPending(nullptr));

  queue_.EndOutage("back");
  EXPECT_EQ(queue_.state(), kUp);
  EXPECT_FALSE(Push(4).is_revoked());
  EXPECT_EQ(NextStep(), 4);
  const JobQueue::Report report = queue_.TakeReport();
  EXPECT_EQ(report.new_failure, hung_);  // The trainer has yet to hear of it.
  EXPECT_EQ(report.lasting_failure, absl::OkStatus());
  EXPECT_THAT(report.notices, testing::ElementsAre(testing::Field(&Notice::text, "back")));
}

TEST_F(JobQueueTest, AnOutageThatTheTrainerMetItselfIsNoNewsOnceItIsOver) {
  queue_.NoteOutage(hung_);
  EXPECT_EQ(queue_.state(), kOutage);
  queue_.EndOutage("back");
  EXPECT_EQ(queue_.TakeReport().new_failure, absl::OkStatus());
}

TEST_F(JobQueueTest, ARunThatIsLostInAnOutageStaysLost) {
  queue_.Fail(hung_);
  queue_.Fail(deleted_);
  queue_.EndOutage("back");
  EXPECT_EQ(queue_.state(), kRunLost);
  EXPECT_EQ(queue_.lasting_failure(), deleted_);
  EXPECT_TRUE(Push(1).is_revoked());
}

TEST_F(JobQueueTest, ClosingRevokesEveryLoanAndIsFinal) {
  const Loan under_way = Push(1);
  const Loan queued = Push(2);
  queue_.Close();
  EXPECT_TRUE(under_way.is_revoked());
  EXPECT_TRUE(queued.is_revoked());
  EXPECT_EQ(NextStep(), -1);
  queue_.Fail(hung_);
  queue_.EndOutage("back");
  EXPECT_EQ(queue_.state(), kClosed);
}

TEST(ConnectionState, AnIdleSenderIsWokenByAJobAnOutageOrTheClose) {
  for (const auto& wake : std::vector<std::function<void(JobQueue&)>>{
           [](JobQueue& queue) { queue.Submit(CheckJob{}); },
           [](JobQueue& queue) { queue.NoteOutage(absl::UnavailableError("")); },
           &JobQueue::Close}) {
    JobQueue queue;
    auto sender = std::async(std::launch::async, [&] { queue.Next(5s); });
    // Again and again, since the sender may not be waiting yet.
    for (int i = 0; i < 200 && sender.wait_for(10ms) != std::future_status::ready; ++i) wake(queue);
    EXPECT_EQ(sender.wait_for(0ms), std::future_status::ready);
  }
}

TEST_F(JobQueueTest, AcrossOutagesEachLoanIsCommittedInOrderOrRevoked) {
  std::vector<int64_t> applied;
  std::jthread sender([&] {
    while (queue_.state() != kClosed) {
      const Job* job = queue_.Next(1ms);
      if (job == nullptr) {
        queue_.EndOutage("back");
        continue;
      }
      const auto& push = std::get<PushJob>(*job);
      if (push.header.step % 10 == 0) {
        queue_.Fail(hung_);
      } else {
        push.loan.CommitForDaemon();
        applied.push_back(push.header.step);
      }
      queue_.Pop();
    }
  });
  std::vector<int64_t> committed;
  for (int64_t step = 1; step < 200; ++step) {
    const Loan loan = Push(step);
    EXPECT_EQ(loan.AwaitRead({2}), absl::OkStatus());
    loan.Confirm();
    EXPECT_EQ(queue_.AwaitDone(nullptr, {2}), absl::OkStatus());
    EXPECT_NE(loan.is_committed(), loan.is_revoked());
    if (loan.is_committed()) committed.push_back(step);
    if (HasFailure()) break;
  }
  queue_.Close();
  sender.join();
  EXPECT_EQ(committed, applied);
}

}  // namespace
}  // namespace ema
