#include "common/protocol/commit_word.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <ctime>

namespace ema {
namespace {

constexpr int kStateBits = 4;

static_assert(std::atomic<uint32_t>::is_always_lock_free && sizeof(std::atomic<uint32_t>) == 4);

}  // namespace

CommitWord::CommitWord(std::byte* memory, uint32_t ticket)
    : words_(reinterpret_cast<std::atomic<uint32_t>*>(memory)), ticket_(ticket) {}

uint32_t CommitWord::Encode(PushState state) const {
  return (ticket_ << kStateBits) | static_cast<uint32_t>(state);
}

void CommitWord::Open(PushState state) const {
  words_[0].store(Encode(state));
  words_[1].store(0);
}

PushState CommitWord::state() const {
  const uint32_t word = words_[0].load();
  if (word < Encode(PushState::kLent) || word > Encode(PushState::kRevoked)) {
    return PushState::kRevoked;
  }
  return static_cast<PushState>(word % (1U << kStateBits));
}

bool CommitWord::Advance(PushState from, PushState to) const {
  uint32_t expected = Encode(from);
  if (!words_[0].compare_exchange_strong(expected, Encode(to))) return false;
  syscall(SYS_futex, words_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  return true;
}

bool CommitWord::Revoke() const {
  while (true) {
    const PushState now = state();
    if (now == PushState::kCommitted) return false;
    if (now == PushState::kRevoked || Advance(now, PushState::kRevoked)) return true;
  }
}

void CommitWord::WaitWhile(PushState state, std::chrono::milliseconds time) const {
  const timespec timeout{time.count() / 1000, time.count() % 1000 * 1'000'000};
  syscall(SYS_futex, words_, FUTEX_WAIT, Encode(state), &timeout, nullptr, 0);
}

}  // namespace ema
