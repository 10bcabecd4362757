// The client's side of one push's weights. Nothing else in the client touches the commit word.

#ifndef EMA_CLIENT_CPP_LENDING_LOAN_H_
#define EMA_CLIENT_CPP_LENDING_LOAN_H_

#include <cstdint>
#include <functional>
#include <memory>

#include "client/cpp/capture/slot.h"
#include "client/cpp/connection/patience.h"
#include "common/protocol/commit_word.h"

namespace ema {

// It goes through the states of commit_word.h, and ends committed or revoked. A push that lends
// nothing has one too, which begins confirmed. Copies are the same loan. Thread-safe.
class Loan {
 public:
  // Who reads the live weights after the push has returned.
  enum class Reader : uint8_t {
    kNobody,
    kSideStream,  // The fence has the trainer's GPU wait for it, and not the trainer's thread.
    kSender,      // To make a delta.
    kDaemon,
  };

  // Takes the slot's word over, so that an earlier loan with another `ticket` reads as revoked.
  Loan(std::shared_ptr<const Slot> slot, uint32_t ticket, Reader reader);

  const std::shared_ptr<const Slot>& slot() const { return slot_; }
  uint32_t ticket() const { return ticket_; }
  Reader reader() const { return reader_; }

  bool awaits_verdict() const { return word_.state() == PushState::kRead; }
  bool is_committed() const { return word_.state() == PushState::kCommitted; }
  bool is_revoked() const { return word_.state() == PushState::kRevoked; }
  bool is_confirmed() const { return word_.state() == PushState::kConfirmed; }
  // Whether the daemon may have begun an update with it that no verdict undoes.
  bool is_for_good() const { return word_.is_for_good(); }

  // The trainer's thread calls the first before it writes to the weights or gives a verdict. The
  // verdict is one of the other two. Revoke says whether it has ended the loan.
  absl::Status AwaitRead(const Patience& patience) const;
  void Confirm() const;
  bool Revoke() const;

  // The rest is for the sender's thread.

  // Says that the weights have been read, and waits for the verdict, which any Revoke gives.
  // `on_read` is called in between, if the verdict is still to come.
  void AwaitVerdict(const std::function<void()>& on_read = nullptr) const;
  // The same, and then commits it if it was confirmed, as a daemon that has died would have.
  void CommitForDaemon() const;
  // Readies it for a daemon that has not applied the push. False if its weights are gone.
  bool Reopen() const;
  // For Patience::made_progress. A daemon that has read the loan is the one that waits.
  std::function<bool()> WatchProgress() const;

 private:
  std::shared_ptr<const Slot> slot_;
  uint32_t ticket_;
  Reader reader_;
  CommitWord word_;
};

}  // namespace ema

#endif  // EMA_CLIENT_CPP_LENDING_LOAN_H_
