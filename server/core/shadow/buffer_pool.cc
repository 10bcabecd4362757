#include "server/core/shadow/buffer_pool.h"

#include <algorithm>
#include <utility>

#include "common/base/status.h"

namespace ema {
namespace {

// A reader that comes back within this time finds its replacement buffer still warm.
constexpr double kSurplusSeconds = 2;

auto& EntryOf(auto& entries, const Buffer& buffer) {
  return *std::ranges::find(entries, &buffer, [](const auto& one) { return one.buffer.get(); });
}

}  // namespace

std::shared_ptr<BufferPool> BufferPool::Create(Device& device, int64_t buffer_bytes) {
  std::shared_ptr<BufferPool> pool(new BufferPool(device, buffer_bytes));
  device.AddCache(pool);
  return pool;
}

BufferPool::BufferPool(Device& device, int64_t buffer_bytes)
    : device_(device), buffer_bytes_(buffer_bytes) {}

absl::StatusOr<std::shared_ptr<Buffer>> BufferPool::Acquire(const Room& room) {
  {
    const MutexLock lock(mutex_);
    for (Entry& entry : entries_) {
      if (entry.IsFree()) return Lease(entry);
    }
  }
  return Grow(room);
}

absl::StatusOr<std::shared_ptr<Buffer>> BufferPool::Allocate(const Room& room) {
  if (room.budget == nullptr) return device_.AllocateTrack(buffer_bytes_);
  EMA_ASSIGN_OR_RETURN(const Claim reserved, room.budget->Reserve(buffer_bytes_));
  if (room.headroom > 0) EMA_RETURN_IF_ERROR(device_.CheckRoom(buffer_bytes_ + room.headroom));
  return device_.AllocateTrack(buffer_bytes_);
}

absl::StatusOr<std::shared_ptr<Buffer>> BufferPool::Grow(const Room& room) {
  EMA_ASSIGN_OR_RETURN(std::shared_ptr<Buffer> buffer, Allocate(room));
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

std::shared_ptr<const Buffer> BufferPool::Pin(const std::shared_ptr<const Buffer>& buffer,
                                              Holder holder) {
  const MutexLock lock(mutex_);
  Entry& entry = EntryOf(entries_, *buffer);
  ++entry.pins;
  NoteSurplus();
  if (holder != Holder::kDisk) return GiveOut(entry, buffer, [](Entry& back) { --back.pins; });
  ++entry.disk_pins;
  return GiveOut(entry, buffer, [](Entry& back) {
    --back.pins;
    --back.disk_pins;
  });
}

Holder BufferPool::HolderOf(const Buffer& buffer) const {
  const MutexLock lock(mutex_);
  const Entry& entry = EntryOf(entries_, buffer);
  if (entry.pins > entry.disk_pins || buffer.IsShared()) return Holder::kReader;
  return entry.pins > 0 ? Holder::kDisk : Holder::kNobody;
}

int BufferPool::CountUnheld() const {
  const MutexLock lock(mutex_);
  return CountWithoutReaders();
}

absl::Status BufferPool::AdmitReader(MemoryBudget& budget) {
  const absl::Status overdrawn = budget.Reserve(0).status();
  {
    const MutexLock lock(mutex_);
    // A spare that was allocated past the budget must go again, and not become a reader's.
    if (reserve_ > 0) EMA_RETURN_IF_ERROR(overdrawn);
  }
  return Replenish({&budget});
}

void BufferPool::SetReserve(int reserve) {
  const MutexLock lock(mutex_);
  reserve_ = reserve;
}

absl::Status BufferPool::Replenish(const Room& room) {
  const MutexLock one_at_a_time(replenishing_);
  while (true) {
    {
      const MutexLock lock(mutex_);
      if (CountWithoutReaders() >= reserve_) return absl::OkStatus();
    }
    EMA_ASSIGN_OR_RETURN(std::shared_ptr<Buffer> buffer, Allocate(room));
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

bool BufferPool::HasExtra() const {
  const MutexLock lock(mutex_);
  return std::ssize(entries_) > reserve_;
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
