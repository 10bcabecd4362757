#include "client/cpp/session/sender.h"

#include <bit>

#include "client/cpp/session/recovery.h"
#include "common/base/reason.h"
#include "common/base/status.h"
#include "common/base/stopwatch.h"

namespace ema {
namespace {

constexpr std::chrono::milliseconds kLookInterval(250);
// A wait in the driver could not be ended if the trainer's GPU hung, so its event is polled.
constexpr std::chrono::microseconds kGpuPoll(200);
// PyTorch counts a write on a GPU when it has launched it. This is ample for the launches of one
// that began before a copy had ended.
constexpr std::chrono::microseconds kLaunchTime(5000);
// A run that has diverged is rejected at every step. Past this, only each doubling is warned of.
constexpr uint64_t kRejectionsAllWarnedOf = 8;

class Sender {
 public:
  Sender(Session& session, JobQueue& queue, const TrackerOptions& options)
      : session_(session),
        queue_(queue),
        options_(options),
        patience_{options.client.timeout, [this] { return CheckOpen(); }} {}

  void Run(const std::stop_token& stop) {
    const std::stop_callback close(stop, [this] { queue_.Close(); });
    YieldToTrainer();
    while (queue_.state() != ConnectionState::kClosed) {
      if (Job* job = queue_.Next(kLookInterval)) {
        std::visit([&](auto& one) { this->Do(one); }, *job);
        queue_.Pop();
      } else {
        recovery_.Look();
      }
      session_.TendBlocks();
    }
  }

 private:
  absl::Status CheckOpen() const {
    return queue_.state() == ConnectionState::kClosed ? absl::CancelledError("closed")
                                                      : absl::OkStatus();
  }

  void Do(const PushJob& job) {
    // A failure is on record before the trainer is woken by the revoke.
    const absl::StatusOr<Session::Answer> answer = Deliver(job);
    PassOn(answer);
    // A loan that was read and not committed may have a verdict yet to come.
    job.loan.Revoke();
    recovery_.Conclude(job, answer);
    // Whatever the failure was, no push may take the slot until a daemon has finished that step.
    if (!answer.ok() && recovery_.has_unfinished_step() && queue_.state() == ConnectionState::kUp) {
      queue_.Fail(
          Reworded(answer.status(), absl::StatusCode::kUnavailable, answer.status().message()));
    }
    if (answer.ok()) CompleteCasts(job, answer->made_casts);
  }

  // One that stays empty is taken by the trainer, which then meets the error.
  void CompleteCasts(const PushJob& job, bool were_made) {
    for (const std::shared_ptr<Cast>& cast : job.casts) {
      if (cast->is_spoilt() || queue_.state() != ConnectionState::kUp) continue;
      if (were_made) {
        cast->NoteMade(job.header.step);
        continue;
      }
      const absl::Status taken =
          cast->Take(job.header.step, std::bind_front(&Sender::PullOwn, this, cast->track()));
      if (IsTimeout(taken)) queue_.Fail(taken);
    }
  }

  absl::StatusOr<Snapshot> PullOwn(const std::string& track, std::optional<Dtype> dtype,
                                   const std::vector<uint32_t>& positions) const {
    EMA_ASSIGN_OR_RETURN(Snapshot snapshot, session_.PullSome(track, dtype, positions, patience_));
    // A daemon that has just restored the run serves an older step, and counts it as crashed.
    if (snapshot.run_id != session_.welcome().run_id || snapshot.state != RunState::kRunning) {
      return absl::AbortedError("the daemon no longer has the run as it was");
    }
    return snapshot;
  }

  void Do(const SkipJob& job) {
    session_.Skip(job.header);
    // A daemon that is in trouble shows that at the next push, which has the totals too.
    if (!queue_.HasMore()) session_.ReportSkip(job.header, patience_).IgnoreError();
  }

  void Do(const RepeatJob& job) {
    // To a daemon that never saw the step, its repeat would be a push without weights.
    if (job.header.step != session_.answered().step) return;
    const absl::StatusOr<Session::Answer> answer = session_.Repeat(job.header, patience_);
    if (answer.ok()) return PassOn(answer);
    const absl::StatusOr<bool> mended = recovery_.Mend(answer.status());
    if (!mended.value_or(false)) queue_.Fail(mended.ok() ? answer.status() : mended.status());
  }

  void Do(const CheckJob& job) {
    const absl::Status status = recovery_.Mend(job.outcome).status();
    if (!status.ok()) queue_.Fail(status);
  }

  static void Do(FreeJob& job) { job.slots.clear(); }

  absl::Status AwaitGpus(const Slot& slot) const {
    while (true) {
      EMA_ASSIGN_OR_RETURN(const bool filled, slot.IsFilled());
      if (filled) return absl::OkStatus();
      EMA_RETURN_IF_ERROR(patience_.Pause(kGpuPoll));
    }
  }

  // Waits, for as long as it takes, until the trainer's side of the push is complete.
  absl::Status AwaitWeights(const PushJob& job) {
    if (job.permit) job.permit->Give();  // The daemon has finished with every push before it.
    for (const SideStream::Issued& issued : job.side_copies) {
      while (issued.wait_for(kWaitSlice) != std::future_status::ready) {
        EMA_RETURN_IF_ERROR(patience_.check_interrupt());
      }
      EMA_RETURN_IF_ERROR(issued.get());
    }
    EMA_RETURN_IF_ERROR(AwaitGpus(*job.loan.slot()));
    for (const std::shared_ptr<Cast>& cast : job.casts) {
      cast->Forget();
      EMA_RETURN_IF_ERROR(AwaitGpus(cast->slot()));
    }
    if (job.as_delta) session_.Encode(job);
    const Transports& transports = session_.transports();
    const bool has_landed = job.loan.reader() == Loan::Reader::kSideStream;
    if (has_landed && options_.on_loan_copied) {
      // Confirmed now and not at the fence, it is blended in place while the trainer goes on.
      EMA_RETURN_IF_ERROR(
          patience_.Pause(job.loan.is_confirmed() ? std::chrono::microseconds() : kLaunchTime));
      job.loan.AwaitVerdict(options_.on_loan_copied);
    } else if (!transports.shares_memory() || (has_landed && !transports.shadow_gpu().empty())) {
      // The daemon could not take it back: it does not see the word, or it updates in place.
      job.loan.AwaitVerdict();
    }
    return absl::OkStatus();
  }

  // Pushes it, and again after each reconnection that calls for that.
  absl::StatusOr<Session::Answer> Deliver(const PushJob& job) {
    EMA_RETURN_IF_ERROR(AwaitWeights(job));
    for (std::optional<Stopwatch> failing;;) {
      absl::StatusOr<Session::Answer> answer = session_.Push(job, patience_);
      if (answer.ok()) return answer;
      for (const std::shared_ptr<Cast>& cast : job.casts) cast->Spoil();
      EMA_ASSIGN_OR_RETURN(const bool is_cut, recovery_.IsCut(answer.status()));
      if (!is_cut) return answer;
      // A push that ends every daemon is not tried for ever.
      if (failing && failing->Seconds() > patience_.timeout) {
        return Reworded(answer.status(), absl::StatusCode::kUnavailable, answer.status().message());
      }
      EMA_RETURN_IF_ERROR(recovery_.Reconnect(&job, patience_.timeout));
      if (job.header.step <= session_.answered().step) {
        if (job.loan.is_for_good()) job.loan.CommitForDaemon();  // Its weights have been read now.
        return Session::Answer();
      }
      if (!job.loan.Reopen()) return Session::Answer();
      if (!failing) failing.emplace();
    }
  }

  void PassOn(const absl::StatusOr<Session::Answer>& answer) {
    if (!answer.ok()) return queue_.Fail(answer.status());
    session_.TellOfDisk(answer->disk_warning, std::bind_front(&JobQueue::Tell, &queue_));
    if (answer->applied) rejected_in_a_row_ = 0;
    std::string streak;
    if (answer->rejected && ++rejected_in_a_row_ > kRejectionsAllWarnedOf) {
      if (!std::has_single_bit(rejected_in_a_row_)) return;
      streak = absl::StrCat("; that makes ", rejected_in_a_row_, " pushes in a row");
    }
    for (const std::string& text : answer->warnings)
      queue_.Tell(Notice::Kind::kWarning, text + streak);
  }

  Session& session_;
  JobQueue& queue_;
  const TrackerOptions& options_;
  const Patience patience_;
  Recovery recovery_{session_, queue_, patience_};
  uint64_t rejected_in_a_row_ = 0;
};

}  // namespace

std::jthread StartSender(Session& session, JobQueue& queue, const TrackerOptions& options) {
  return std::jthread([sender = std::make_unique<Sender>(session, queue, options)](
                          const std::stop_token& stop) { sender->Run(stop); });
}

}  // namespace ema
