// The daemon's side of one push's lent weights. Nothing else here touches a commit word.

#ifndef EMA_SERVER_CORE_INTAKE_BORROW_H_
#define EMA_SERVER_CORE_INTAKE_BORROW_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>

#include "common/protocol/commit_word.h"

namespace ema {

// For one thread, but for NoteProgress.
class Borrow {
 public:
  static constexpr int64_t kWordBytes = CommitWord::kBytes;

  // For weights that nobody can take back, and that so have no word.
  Borrow() = default;
  // `word` is aligned to kWordBytes, and outlives it. `is_abandoned` says whether the trainer has
  // gone, so that no verdict will come.
  Borrow(std::byte* word, uint32_t ticket, std::function<bool()> is_abandoned);
  Borrow(Borrow&&) = default;

  // How the push arrived: with live weights, or taken back already. Those must not be read.
  bool arrived_lent() const { return arrived_ == PushState::kLent; }
  bool arrived_revoked() const { return arrived_ == PushState::kRevoked; }

  // For an update that cannot be undone: whether it may begin. Weights that are confirmed already
  // are committed first, so that only those which are still lent can be disturbed.
  bool BeginForGood();
  // Shows the trainer that the daemon is at work.
  void NoteProgress() const;
  // Tells the trainer that its weights have been read, and waits for its verdict if that is of use.
  // `meanwhile`, if it is set, is called in between.
  void Return(bool await_verdict, const std::function<void()>& meanwhile = nullptr) const;
  // Makes the step count, if its trainer has confirmed it. Returns whether it counts.
  bool Commit();
  // Whether the trainer has taken the step back. One that has gone without a verdict has not.
  bool IsRevoked() const { return !committed_ && word_->state() == PushState::kRevoked; }

 private:
  std::optional<CommitWord> word_;
  std::function<bool()> is_abandoned_;
  PushState arrived_ = PushState::kCommitted;
  bool committed_ = true;  // Kept here, since the word may then go on to another ticket.
};

}  // namespace ema

#endif  // EMA_SERVER_CORE_INTAKE_BORROW_H_
