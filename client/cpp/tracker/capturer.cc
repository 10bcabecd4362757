#include "client/cpp/tracker/capturer.h"

#include <utility>

#include "absl/cleanup/cleanup.h"
#include "common/base/status.h"

namespace ema {
namespace {

// PyTorch counts a write to a tensor when the write ends. So a loan is confirmed from another
// thread only after any write that overlapped the daemon's read has had ample time to end.
double IdleLoanSeconds(int64_t lent_bytes) { return 0.2 + static_cast<double>(lent_bytes) / 0.5e9; }

}  // namespace

Capturer::Capturer(TrackedModel& model, const TrackerOptions& options, Notify notify,
                   LongWait& long_wait)
    : model_(model), options_(options), notify_(std::move(notify)), long_wait_(long_wait) {}

absl::Status Capturer::LookAtModel() {
  EMA_RETURN_IF_ERROR(SettleLoan());
  EMA_RETURN_IF_ERROR(model_.Refresh());
  EMA_ASSIGN_OR_RETURN(const bool capturing, copier_.IsCapturing());
  if (!capturing) return absl::OkStatus();
  return InvalidError("a push cannot be part of a CUDA graph; push after each replay");
}

absl::Status Capturer::Capture(const PushHeader& header, TrainerRun& run, const Casts& casts) {
  JobQueue& queue = run.queue();
  run.NoteDue();
  EMA_RETURN_IF_ERROR(run.ProbeGpus(model_.gpus()));
  if (queue.state() != ConnectionState::kUp) return absl::OkStatus();
  const Transports& transports = run.session().transports();
  const bool skips = options_.when_busy == WhenBusy::kSkip;
  Reach reach = transports.reach();
  reach.may_read_live = !skips;  // Or the wait would only move to the fence.
  if (lending_->IsAboutToMove()) EMA_RETURN_IF_ERROR(slots_.GiveBack(queue));
  EMA_ASSIGN_OR_RETURN(const auto plan, lending_->Plan(reach));
  if (skips && slots_.IsBusy(plan->slot_size, queue)) {
    run.Skip(header);
    return absl::OkStatus();
  }
  const absl::StatusOr<std::shared_ptr<const Slot>> slot = slots_.Take(plan->slot_size, queue);
  if (absl::IsResourceExhausted(slot.status()) && plan->slot_size.all_gpu_bytes() > 0) {
    lending_->StopStagingOnGpus(std::string(slot.status().message()));
    return Capture(header, run, casts);
  }
  const bool is_idle = !plan->side_stream_gpus.empty() && !slots_.IsBusy(plan->slot_size, queue);
  if (!slot.ok() || queue.state() != ConnectionState::kUp) return slot.status();

  EMA_RETURN_IF_ERROR(model_.PrepareToRead(plan->staged));
  const Loan::Reader reader = ReaderOf(*plan);
  PushJob job{{plan, Loan(*slot, ++last_ticket_, reader)}, header};
  job.as_delta = options_.transport == Transport::kDelta;
  std::shared_ptr<const void> allocations;
  if (!plan->side_stream_gpus.empty()) {
    EMA_ASSIGN_OR_RETURN(allocations, model_.KeepAllocated(plan->lent));
    job.permit = std::make_shared<SideStream::Permit>();
    if (is_idle) job.permit->Give();
  }
  // With no loan, nothing would keep the weights allocated for the pieces that are issued later.
  absl::Cleanup flush = [this] { copier_.Flush(); };
  EMA_ASSIGN_OR_RETURN(job.side_copies, copier_.Start(*plan, *slot, job.permit.get()));
  job.is_finite = plan->Stage(**slot, pool_);
  EMA_RETURN_IF_ERROR(lending_->Begin(*slot));
  std::move(flush).Cancel();
  if (reader != Loan::Reader::kNobody) {
    const bool in_place = reader == Loan::Reader::kDaemon && !transports.shadow_gpu().empty();
    open_ = {job.loan,
             plan,
             header.step,
             in_place,
             job.permit ? job.permit->decision() : std::shared_future<bool>(),
             std::move(allocations)};
  }
  sum_->Restart(job);
  job.casts = casts;
  queue.Submit(std::move(job));
  return absl::OkStatus();
}

void Capturer::SubmitSum(const PushHeader& header, TrainerRun& run, const Casts& casts) {
  PushJob job{{sum_->plan(), Loan(sum_->slot(), ++last_ticket_, Loan::Reader::kNobody)}, header};
  job.as_delta =
      !run.session().transports().shares_memory() && options_.transport != Transport::kStream;
  job.casts = casts;
  run.queue().Submit(std::move(job));
}

Loan::Reader Capturer::ReaderOf(const CapturePlan& plan) const {
  if (plan.lent.empty()) return Loan::Reader::kNobody;
  if (plan.lent_regions.empty()) return Loan::Reader::kSideStream;
  return options_.transport == Transport::kDelta ? Loan::Reader::kSender : Loan::Reader::kDaemon;
}

absl::Status Capturer::Fence() {
  EMA_ASSIGN_OR_RETURN(const bool capturing, copier_.IsCapturing());
  if (capturing) {
    lending_->StopLendingOnGpus("a CUDA graph will write to them with no fence");
  } else {
    EMA_ASSIGN_OR_RETURN(const bool was_written, lending_->JudgeRetrial());
    if (was_written) RevokeLoan();
  }
  EMA_RETURN_IF_ERROR(SettleLoan());
  return lending_->JudgeTrial();
}

absl::Status Capturer::EndLoan() {
  lending_->CancelTrial();
  return SettleLoan();
}

absl::Status Capturer::EndIdleLoan() {
  if (!open_ || !open_->loan.awaits_verdict()) return absl::OkStatus();
  // The sender has waited already.
  if (open_->loan.reader() == Loan::Reader::kSideStream && options_.on_loan_copied) {
    return SettleLoan();
  }
  if (!open_->read_since) open_->read_since.emplace();
  if (open_->read_since->Seconds() < IdleLoanSeconds(open_->plan->lent_bytes)) {
    return absl::OkStatus();
  }
  return SettleLoan();
}

absl::Status Capturer::EndLoanForWait() {
  lending_->CancelRetrial();
  return SettleLoan();
}

absl::Status Capturer::AwaitRead(const OpenLoan& open) {
  return long_wait_.Time(LongWait::For::kLoan, [&](const Patience& patience) {
    EMA_RETURN_IF_ERROR(Await(patience, [&] {
      return !open.permitted.valid() ||
             open.permitted.wait_for(kWaitSlice) == std::future_status::ready;
    }));
    EMA_RETURN_IF_ERROR(copier_.Fence(*open.plan, *open.loan.slot()));
    return open.loan.AwaitRead(patience);
  });
}

absl::Status Capturer::SettleLoan() {
  if (!open_) return absl::OkStatus();
  const Loan& loan = open_->loan;
  EMA_RETURN_IF_ERROR(AwaitRead(*open_));
  EMA_ASSIGN_OR_RETURN(const std::vector<size_t> disturbed, lending_->Disturbed());
  if (disturbed.empty()) {
    loan.Confirm();
  } else if (loan.Revoke()) {
    notify_(
        Notice::Kind::kWarning,
        absl::StrCat("step ", open_->step,
                     open_->is_read_in_place
                         ? " may have mixed in later weights, which a shadow on a GPU cannot undo: "
                     : loan.is_for_good() ? " may have mixed in later weights, which the daemon "
                                            "has too little memory to undo: "
                                          : " is left out of the average: ",
                     TensorsText(model_.manifest(), disturbed),
                     " changed while lent to the daemon; call fence() before writing to "
                     "weights outside the optimizer's step"));
  }
  open_.reset();
  return absl::OkStatus();
}

absl::Status Capturer::ReplaceManifest(const Manifest& manifest) {
  absl::Status status = lending_->Close();
  model_.Replace(manifest);
  lending_.emplace(model_, pool_, copier_, notify_);
  sum_.emplace(model_, copier_, notify_);
  // The next push reports a model that has changed again.
  if (const absl::Status fits = model_.Refresh(); absl::IsCancelled(fits)) status.Update(fits);
  return status;
}

absl::Status Capturer::Close() {
  copier_.Flush();
  open_.reset();
  slots_.Clear();
  return lending_->Close();
}

}  // namespace ema
