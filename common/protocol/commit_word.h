// The word in shared memory that decides whether a push counts.

#ifndef EMA_COMMON_PROTOCOL_COMMIT_WORD_H_
#define EMA_COMMON_PROTOCOL_COMMIT_WORD_H_

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>

namespace ema {

// A push goes down this list, from kLent or, when its weights were copied, from kConfirmed. The
// trainer can revoke it at any point before kCommitted. Each move is one compare-and-swap, so the
// two sides always agree on the outcome, however long either was stopped.
enum class PushState : uint8_t {
  kLent = 1,   // The daemon may read the live weights.
  kRead,       // Set by the daemon: it has finished reading.
  kConfirmed,  // Set by the trainer: the weights were undisturbed.
  kCommitted,  // Set by the daemon: the step is published.
  kRevoked,
};

// One push's view of eight shared bytes: a futex that holds the push's ticket and state, and a
// counter that the daemon raises while it works, whose top bit is a mark. Once the bytes have gone
// on to another ticket, this push reads as revoked. Thread-safe. It does not own the memory.
class CommitWord {
 public:
  static constexpr int64_t kBytes = 8;

  // `memory` is aligned to kBytes. The low 28 bits of `ticket` count.
  CommitWord(std::byte* memory, uint32_t ticket);

  // Claims the word for this ticket. The trainer calls it before it sends the push.
  void Open(PushState state) const;

  PushState state() const;

  // Moves from `from` to `to` and wakes the other side. False if the state was not `from`.
  bool Advance(PushState from, PushState to) const;

  // False if the push was committed first.
  bool Revoke() const;

  // Returns when the state is not `state`, after `time`, or on a signal.
  void WaitWhile(PushState state, std::chrono::milliseconds time) const;

  // Tells a slow daemon from a hung one.
  void NoteProgress() const { words_[1].fetch_add(1, std::memory_order_relaxed); }
  uint32_t progress() const { return words_[1].load(std::memory_order_relaxed); }

  // The daemon marks an update that cannot be undone, before its last look at the state.
  void MarkForGood() const { words_[1].fetch_or(kForGood); }
  bool is_for_good() const { return (words_[1].load() & kForGood) != 0; }

 private:
  static constexpr uint32_t kForGood = 1U << 31;

  uint32_t Encode(PushState state) const;

  std::atomic<uint32_t>* words_;
  uint32_t ticket_;
};

}  // namespace ema

#endif  // EMA_COMMON_PROTOCOL_COMMIT_WORD_H_
