#include "client/cpp/tracker/capturer.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "common/base/status.h"

namespace ema {
namespace {

// With two, the trainer can copy one step while the daemon still reads the one before.
constexpr size_t kSlots = 2;
// A second slot that takes more of a GPU than this is not worth it. With one, the trainer's thread
// still runs a whole step ahead of its GPU.
constexpr int64_t kMostGpuBytesTwice = int64_t{64} << 20;

// PyTorch counts a write to a tensor when the write ends. So a loan is confirmed from another
// thread only after any write that overlapped the daemon's read has had ample time to end.
double IdleLoanSeconds(int64_t lent_bytes) { return 0.2 + static_cast<double>(lent_bytes) / 0.5e9; }

int64_t GpuBytes(const SlotSize& size) {
  int64_t total = 0;
  for (const auto& [gpu, bytes] : size.gpu_bytes) total += bytes;
  return total;
}

}  // namespace

Capturer::Capturer(TrackedModel& model, const TrackerOptions& options, Notify notify)
    : model_(model), options_(options), notify_(std::move(notify)) {}

absl::Status Capturer::LookAtModel() {
  EMA_RETURN_IF_ERROR(SettleLoan());
  EMA_RETURN_IF_ERROR(model_.Refresh());
  EMA_ASSIGN_OR_RETURN(const bool capturing, copier_.IsCapturing());
  if (!capturing) return absl::OkStatus();
  return InvalidError("a push cannot be part of a CUDA graph; push after each replay");
}

absl::Status Capturer::Capture(const PushHeader& header, TrainerRun& run) {
  JobQueue& queue = run.queue();
  EMA_RETURN_IF_ERROR(run.ProbeGpus(model_.gpus()));
  if (queue.state() != ConnectionState::kUp) return absl::OkStatus();
  const Transports& transports = run.session().transports();
  EMA_ASSIGN_OR_RETURN(const auto plan, lending_->Plan(transports.reach()));
  const absl::StatusOr<std::shared_ptr<const Slot>> slot = TakeSlot(plan->slot_size, queue);
  if (absl::IsResourceExhausted(slot.status()) && GpuBytes(plan->slot_size) > 0) {
    lending_->StopStagingOnGpus(std::string(slot.status().message()));
    return Capture(header, run);
  }
  if (!slot.ok() || queue.state() != ConnectionState::kUp) return slot.status();

  EMA_RETURN_IF_ERROR(model_.PrepareToRead(plan->staged));
  const Loan::Reader reader = ReaderOf(*plan);
  PushJob job{header, plan, Loan(*slot, ++last_ticket_, reader)};
  job.as_delta = options_.transport == Transport::kDelta;
  std::shared_ptr<const void> allocations;
  if (!plan->side_stream_gpus.empty()) {
    EMA_ASSIGN_OR_RETURN(allocations, model_.KeepAllocated(plan->lent));
  }
  // With no loan, nothing would keep the weights allocated for the pieces that are issued later.
  absl::Cleanup flush = [this] { copier_.Flush(); };
  EMA_ASSIGN_OR_RETURN(job.side_copies, copier_.Start(*plan, *slot));
  plan->Stage(**slot, pool_);
  EMA_RETURN_IF_ERROR(lending_->Begin(*slot));
  std::move(flush).Cancel();
  if (reader != Loan::Reader::kNobody) {
    const bool in_place = reader == Loan::Reader::kDaemon && !transports.shadow_gpu().empty();
    open_ = {job.loan, plan, header.step, in_place, std::move(allocations)};
  }
  sum_->Restart(job);
  queue.Submit(std::move(job));
  return absl::OkStatus();
}

void Capturer::SubmitSum(const PushHeader& header, TrainerRun& run) {
  PushJob job{header, sum_->plan(), Loan(sum_->slot(), ++last_ticket_, Loan::Reader::kNobody)};
  job.as_delta =
      !run.session().transports().shares_memory() && options_.transport != Transport::kStream;
  run.queue().Submit(std::move(job));
}

Loan::Reader Capturer::ReaderOf(const CapturePlan& plan) const {
  if (plan.lent.empty()) return Loan::Reader::kNobody;
  if (plan.lent_regions.empty()) return Loan::Reader::kSideStream;
  return options_.transport == Transport::kDelta ? Loan::Reader::kSender : Loan::Reader::kDaemon;
}

absl::StatusOr<std::shared_ptr<const Slot>> Capturer::TakeSlot(const SlotSize& size,
                                                               JobQueue& queue) {
  if (!slots_.empty() && slots_.front()->size != size)
    queue.Submit(FreeJob{std::exchange(slots_, {})});
  const size_t most = GpuBytes(size) > kMostGpuBytesTwice ? 1 : kSlots;
  if (slots_.empty() || (slots_.size() < most && queue.IsPending(slots_.front().get()))) {
    const absl::StatusOr<std::shared_ptr<Slot>> added = Slot::Create(size);
    if (added.ok()) slots_.insert(slots_.begin(), *added);
    if (slots_.empty()) return WithContext(added.status(), "cannot stage the weights");
  }
  const Slot& oldest = *slots_.front();
  if (!oldest.page_lock.ok() && !std::exchange(warned_of_page_lock_, true)) {
    notify_(Notice::Kind::kSlowPath,
            absl::StrCat("each push waits for the GPU: ", oldest.page_lock.status().message()));
  }
  EMA_RETURN_IF_ERROR(queue.AwaitDone(&oldest, forever_));
  std::ranges::rotate(slots_, slots_.begin() + 1);
  return slots_.back();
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

absl::Status Capturer::SettleLoan() {
  if (!open_) return absl::OkStatus();
  const Loan& loan = open_->loan;
  EMA_RETURN_IF_ERROR(copier_.Fence(*open_->plan, *loan.slot()));
  EMA_RETURN_IF_ERROR(loan.AwaitRead(forever_));
  EMA_ASSIGN_OR_RETURN(const std::vector<size_t> disturbed, lending_->Disturbed());
  if (disturbed.empty()) {
    loan.Confirm();
  } else if (loan.Revoke()) {
    notify_(
        Notice::Kind::kWarning,
        absl::StrCat("step ", open_->step,
                     open_->is_read_in_place
                         ? " may have mixed in later weights, which a shadow on a GPU cannot undo: "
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
  slots_.clear();
  return lending_->Close();
}

}  // namespace ema
