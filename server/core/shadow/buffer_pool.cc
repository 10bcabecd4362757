#include "server/core/shadow/buffer_pool.h"

#include <algorithm>
#include <utility>

#include "common/base/status.h"

namespace ema {
namespace {

// A reader that comes back within this time finds its replacement buffer still warm.
constexpr double kSurplusSeconds = 2;

}  // namespace

std::shared_ptr<BufferPool> BufferPool::Create(Device& device, int64_t buffer_bytes) {
  std::shared_ptr<BufferPool> pool(new BufferPool(device, buffer_bytes));
  device.AddCache(pool);
  return pool;
}

BufferPool::BufferPool(Device& device, int64_t buffer_bytes)
    : device_(device), buffer_bytes_(buffer_bytes) {}

absl::StatusOr<std::shared_ptr<Buffer>> BufferPool::Acquire() {
  {
    const MutexLock lock(mutex_);
    for (Entry& entry : entries_) {
      if (entry.IsFree()) return Lease(entry);
    }
  }
  EMA_ASSIGN_OR_RETURN(std::shared_ptr<Buffer> buffer, device_.Allocate(buffer_bytes_));
  buffer->Prefault();
  const MutexLock lock(mutex_);
  return Lease(entries_.emplace_back(Entry{.buffer = std::move(buffer), .touched = true}));
}

std::shared_ptr<Buffer> BufferPool::Lease(Entry& entry) {
  entry.acquired = true;
  return GiveOut(entry, entry.buffer, [](Entry& back) { back.acquired = false; });
}

// The result keeps its own buffer alive, and not the pool with all the others.
std::shared_ptr<Buffer> BufferPool::GiveOut(Entry& entry, Claim owner, void (*take_back)(Entry&)) {
  return {entry.buffer.get(),
          [pool = weak_from_this(), &entry, owner = std::move(owner), take_back](Buffer* /*same*/) {
            const std::shared_ptr<BufferPool> self = pool.lock();
            if (!self) return;
            const MutexLock lock(self->mutex_);
            take_back(entry);
          }};
}

absl::StatusOr<std::shared_ptr<const Buffer>> BufferPool::Pin(
    const std::shared_ptr<const Buffer>& buffer, MemoryBudget* budget) {
  constexpr const char* kRefusal = "there is no room for a snapshot";
  const absl::Status overdrawn = budget != nullptr ? budget->Reserve(0).status() : absl::OkStatus();
  Entry* entry = nullptr;
  {
    const MutexLock lock(mutex_);
    // A spare that was allocated past the budget must go again, and not become a reader's.
    if (reserve_ > 0) EMA_RETURN_IF_ERROR(WithContext(overdrawn, kRefusal));
    entry = &*std::find_if(entries_.begin(), entries_.end(),
                           [&](const Entry& other) { return other.buffer == buffer; });
    ++entry->pins;
    NoteSurplus();
  }
  std::shared_ptr<const Buffer> pinned = GiveOut(*entry, buffer, [](Entry& back) { --back.pins; });
  EMA_RETURN_IF_ERROR(WithContext(Replenish(budget), kRefusal));
  return pinned;
}

void BufferPool::SetReserve(int reserve) {
  const MutexLock lock(mutex_);
  reserve_ = reserve;
}

absl::Status BufferPool::Replenish(MemoryBudget* budget) {
  const MutexLock one_at_a_time(replenishing_);
  while (true) {
    {
      const MutexLock lock(mutex_);
      if (CountWithoutReaders() >= reserve_) return absl::OkStatus();
    }
    const absl::StatusOr<Claim> room = budget != nullptr ? budget->Reserve(buffer_bytes_) : Claim();
    EMA_RETURN_IF_ERROR(room.status());
    EMA_ASSIGN_OR_RETURN(std::shared_ptr<Buffer> buffer, device_.Allocate(buffer_bytes_));
    const MutexLock lock(mutex_);
    entries_.push_back({.buffer = std::move(buffer)});
  }
}

std::shared_ptr<Buffer> BufferPool::TakeUntouched() {
  const MutexLock lock(mutex_);
  for (Entry& entry : entries_) {
    if (!std::exchange(entry.touched, true)) return entry.buffer;
  }
  return nullptr;
}

bool BufferPool::Tend() {
  while (const std::shared_ptr<Buffer> buffer = TakeUntouched()) buffer->Prefault();

  std::list<Entry> freed;  // Destroyed after the lock is released.
  const MutexLock lock(mutex_);
  if (NoteSurplus() > 0 && surplus_->time.Seconds() >= kSurplusSeconds) {
    freed = TakeFree(surplus_->least);
  }
  const auto acquired = std::count_if(entries_.begin(), entries_.end(),
                                      [](const Entry& entry) { return entry.acquired; });
  return std::ssize(entries_) > std::max<int64_t>(reserve_, acquired) ||
         std::any_of(entries_.begin(), entries_.end(), [](const Entry& e) { return e.pins > 0; });
}

void BufferPool::FreeIdle() {
  std::list<Entry> freed;  // Destroyed after the lock is released.
  const MutexLock lock(mutex_);
  freed = TakeFree(NoteSurplus());
}

int BufferPool::NoteSurplus() {
  const int now = CountWithoutReaders() - reserve_;
  if (now <= 0) {
    surplus_.reset();
  } else if (surplus_) {
    surplus_->least = std::min(surplus_->least, now);
  } else {
    surplus_ = Surplus{now};
  }
  return now;
}

std::list<BufferPool::Entry> BufferPool::TakeFree(int count) {
  std::list<Entry> taken;
  // The newest first, since Acquire prefers the oldest, which are warm.
  for (auto end = entries_.end(); end != entries_.begin() && std::ssize(taken) < count;) {
    if (const auto entry = std::prev(end); entry->IsFree()) {
      taken.splice(taken.end(), entries_, entry);
    } else {
      end = entry;
    }
  }
  surplus_.reset();
  return taken;
}

BufferPool::Usage BufferPool::usage() const {
  const MutexLock lock(mutex_);
  const int64_t count = std::ssize(entries_);
  return {count * buffer_bytes_, (count - CountWithoutReaders()) * buffer_bytes_};
}

int BufferPool::CountWithoutReaders() const {
  return static_cast<int>(std::count_if(entries_.begin(), entries_.end(),
                                        [](const Entry& entry) { return !entry.HasReaders(); }));
}

}  // namespace ema
