#include "server/core/intake/borrow.h"

#include <chrono>
#include <utility>

namespace ema {
namespace {

// The trainer's verdict wakes the daemon at once. Only its death has to be looked for.
constexpr std::chrono::milliseconds kVerdictPoll(100);

}  // namespace

Borrow::Borrow(std::byte* word, uint32_t ticket, std::function<bool()> is_abandoned)
    : word_(std::in_place, word, ticket),
      is_abandoned_(std::move(is_abandoned)),
      arrived_(word_->state()),
      committed_(false) {}

bool Borrow::BeginForGood() {
  if (committed_ || word_->state() == PushState::kRevoked) return committed_;
  // In this order, so that a trainer which revokes and then finds no mark knows that it came first.
  word_->MarkForGood();
  return word_->state() == PushState::kLent || Commit();
}

void Borrow::NoteProgress() const {
  if (word_) word_->NoteProgress();
}

void Borrow::Return(bool await_verdict, const std::function<void()>& meanwhile) const {
  if (committed_ || !word_->Advance(PushState::kLent, PushState::kRead)) return;
  if (meanwhile) meanwhile();
  while (await_verdict && word_->state() == PushState::kRead && !is_abandoned_()) {
    word_->WaitWhile(PushState::kRead, kVerdictPoll);
  }
}

bool Borrow::Commit() {
  if (committed_ || arrived_revoked()) return committed_;
  return committed_ = word_->Advance(PushState::kConfirmed, PushState::kCommitted);
}

}  // namespace ema
