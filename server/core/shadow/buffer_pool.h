#ifndef EMA_SERVER_CORE_SHADOW_BUFFER_POOL_H_
#define EMA_SERVER_CORE_SHADOW_BUFFER_POOL_H_

#include <cstdint>
#include <list>
#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "common/base/mutex.h"
#include "common/base/stopwatch.h"
#include "server/compute/device.h"
#include "server/compute/memory_budget.h"

namespace ema {

// Who keeps a buffer from being written over. An update may wait for the disk, and for no reader.
enum class Holder : uint8_t { kNobody, kDisk, kReader };

// What a buffer that can be done without has to fit in.
struct Room {
  MemoryBudget* budget = nullptr;
  int64_t headroom = 0;  // Bytes of the machine's that it leaves to the trainer.
};

// The equal buffers that a model's tracks take turns in. It keeps a reserve of them that no reader
// has, so that an update always finds one, and recycles a buffer only when nobody can see it.
// Thread-safe. Its lock is never held while memory is allocated, touched or freed.
class BufferPool final : public Cache, public std::enable_shared_from_this<BufferPool> {
 public:
  struct Usage {
    int64_t bytes = 0;
    int64_t reader_bytes = 0;
  };

  // `device` outlives it. The reserve starts at 0.
  static std::shared_ptr<BufferPool> Create(Device& device, int64_t buffer_bytes);

  // A buffer to write. It comes back when the last copy of the pointer is gone.
  absl::StatusOr<std::shared_ptr<Buffer>> Acquire(const Room& room = {});
  // The same, but it is a new one even if another is free.
  absl::StatusOr<std::shared_ptr<Buffer>> Grow(const Room& room);

  // Counts `buffer`, which came from Acquire, as `holder`'s while the result lives.
  std::shared_ptr<const Buffer> Pin(const std::shared_ptr<const Buffer>& buffer, Holder holder);
  Holder HolderOf(const Buffer& buffer) const;
  // The buffers that are nobody's but an update's, whether or not they are in use.
  int CountUnheld() const;

  // After a reader's Pin. The replacement is allocated here, so if memory is short it is the reader
  // who is refused.
  absl::Status AdmitReader(MemoryBudget& budget);

  void SetReserve(int reserve);

  // Allocates what the reserve lacks, without touching it.
  absl::Status Replenish(const Room& room = {});

  // The slow work: touches new buffers, and frees those that have been surplus for a while.
  // Returns whether it should be called again soon.
  bool Tend();

  // Frees all that are surplus now.
  void FreeIdle() override;

  // Whether it has more buffers than its reserve.
  bool HasExtra() const;
  Usage usage() const;

 private:
  struct Entry {
    std::shared_ptr<Buffer> buffer;
    bool acquired = false;
    bool touched = false;
    int pins = 0;
    int disk_pins = 0;  // Of those.

    bool HasReaders() const { return pins > 0 || buffer->IsShared(); }
    bool IsFree() const { return !acquired && !HasReaders(); }
  };

  // A stretch of time through which some buffers have been surplus.
  struct Surplus {
    int least = 0;
    Stopwatch time;
  };

  BufferPool(Device& device, int64_t buffer_bytes);

  absl::StatusOr<std::shared_ptr<Buffer>> Allocate(const Room& room);
  // Returns the buffers that are surplus now.
  int NoteSurplus() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Up to `count` free entries, to be destroyed once the lock is released.
  std::list<Entry> TakeFree(int count) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  int CountWithoutReaders() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::shared_ptr<Buffer> Lease(Entry& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::shared_ptr<Buffer> GiveOut(Entry& entry, Claim owner, void (*take_back)(Entry&));
  std::shared_ptr<Buffer> TakeUntouched();

  Device& device_;
  const int64_t buffer_bytes_;
  Mutex replenishing_;  // Keeps two readers from both making up the same lack.
  mutable Mutex mutex_;
  int reserve_ ABSL_GUARDED_BY(mutex_) = 0;
  std::list<Entry> entries_ ABSL_GUARDED_BY(mutex_);
  std::optional<Surplus> surplus_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ema

#endif  // EMA_SERVER_CORE_SHADOW_BUFFER_POOL_H_
