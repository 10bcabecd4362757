#include "client/cpp/lending/loan.h"

#include <utility>

namespace ema {

static_assert(CommitWord::kBytes <= kTensorAlignment);

Loan::Loan(std::shared_ptr<const Slot> slot, uint32_t ticket, Reader reader)
    : slot_(std::move(slot)),
      ticket_(ticket),
      reader_(reader),
      word_(slot_->mapping.data(), ticket) {
  word_.Open(reader == Reader::kNobody ? PushState::kConfirmed : PushState::kLent);
}

absl::Status Loan::AwaitRead(const Patience& patience) const {
  if (reader_ == Reader::kSideStream || word_.state() != PushState::kLent) return absl::OkStatus();
  return Await(patience, [&] {
    word_.WaitWhile(PushState::kLent, kWaitSlice);
    return word_.state() != PushState::kLent;
  });
}

void Loan::Confirm() const {
  // In this order, since the word may go from the one to the other in between.
  if (!word_.Advance(PushState::kLent, PushState::kConfirmed)) {
    word_.Advance(PushState::kRead, PushState::kConfirmed);
  }
}

bool Loan::Revoke() const { return !is_revoked() && word_.Revoke(); }

void Loan::AwaitVerdict(const std::function<void()>& on_read) const {
  if (word_.Advance(PushState::kLent, PushState::kRead) && on_read) on_read();
  while (awaits_verdict()) word_.WaitWhile(PushState::kRead, std::chrono::seconds(1));
}

void Loan::CommitForDaemon() const {
  AwaitVerdict();
  word_.Advance(PushState::kConfirmed, PushState::kCommitted);
}

bool Loan::Reopen() const {
  // The trainer does not write to what it has lent until the word has moved.
  if (reader_ == Reader::kDaemon) return word_.state() == PushState::kLent;
  word_.Advance(PushState::kCommitted, PushState::kConfirmed);
  return !is_revoked();
}

std::function<bool()> Loan::WatchProgress() const {
  return [loan = *this, seen = word_.progress()]() mutable {
    const uint32_t before = std::exchange(seen, loan.word_.progress());
    return seen != before || loan.awaits_verdict();
  };
}

}  // namespace ema
