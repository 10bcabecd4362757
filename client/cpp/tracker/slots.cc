#include "client/cpp/tracker/slots.h"

#include <sys/mman.h>

#include <algorithm>

#include "common/base/status.h"

namespace ema {
namespace {

// With two slots, the trainer can copy one step while the daemon still reads the one before. That
// only evens out their paces, and is not worth more memory than this.
constexpr int64_t kMostHostBytesTwice = int64_t{8} << 20;
// With one, the trainer's thread still runs a whole step ahead of its GPU.
constexpr int64_t kMostGpuBytesTwice = int64_t{64} << 20;

size_t MostSlots(const SlotSize& size) {
  const bool is_small = size.host_bytes <= kMostHostBytesTwice + size.aside_bytes / 32 &&
                        size.all_gpu_bytes() <= kMostGpuBytesTwice;
  return is_small ? 2 : 1;
}

bool SharesAside(const SlotSize& size) { return size.aside_bytes > kMostHostBytesTwice; }

}  // namespace

bool Slots::IsBusy(const SlotSize& size, const JobQueue& queue) const {
  const auto pending = static_cast<size_t>(std::ranges::count_if(
      slots_,
      [&](const std::shared_ptr<const Slot>& slot) { return queue.IsPending(slot.get()); }));
  return pending >= (SharesAside(size) ? 1 : MostSlots(size));
}

absl::StatusOr<std::shared_ptr<const Slot>> Slots::Take(const SlotSize& size, JobQueue& queue) {
  if (!slots_.empty() && (slots_.front()->size != size || !borrowed_.expired())) {
    borrowed_.reset();
    queue.Submit(FreeJob{std::exchange(slots_, {})});
  }
  if (slots_.empty() || (slots_.size() < MostSlots(size) && queue.IsPending(slots_[0].get()))) {
    const absl::StatusOr<std::shared_ptr<Slot>> added =
        Slot::Create(size, slots_.empty() || !SharesAside(size) ? nullptr : slots_[0]->aside);
    if (added.ok()) slots_.insert(slots_.begin(), *added);
    if (slots_.empty()) return WithContext(added.status(), "cannot stage the weights");
  }
  const Slot& oldest = *slots_.front();
  absl::Status locked = oldest.page_lock.status();
  if (oldest.aside) locked.Update(oldest.aside->page_lock.status());
  if (!locked.ok() && !std::exchange(warned_of_page_lock_, true)) {
    notify_(Notice::Kind::kSlowPath,
            absl::StrCat("each push waits for the GPU: ", locked.message()));
  }
  EMA_RETURN_IF_ERROR(AwaitDone(oldest, queue));
  std::ranges::rotate(slots_, slots_.begin() + 1);
  return slots_.back();
}

absl::Status Slots::AwaitDone(const Slot& slot, JobQueue& queue) {
  if (!queue.IsPending(&slot)) return absl::OkStatus();
  return long_wait_.Time(LongWait::For::kSlot, [&](const Patience& patience) {
    return queue.AwaitDone(&slot, patience);
  });
}

absl::Status Slots::GiveBack(JobQueue& queue) {
  if (slots_.empty() || MostSlots(slots_[0]->size) > 1 || !slots_[0]->gpus.empty()) {
    return absl::OkStatus();
  }
  EMA_RETURN_IF_ERROR(AwaitDone(*slots_[0], queue));
  // The daemon has it mapped until the next push. The first page has the commit word.
  const Mapping& memory = slots_[0]->mapping;
  if (slots_[0].use_count() == 1 && queue.state() == ConnectionState::kUp) {
    madvise(memory.data() + PageSize(), memory.size() - PageSize(), MADV_REMOVE);
  }
  slots_.clear();
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<const Mapping>> Slots::Borrow() {
  // Any other owner is a step that a daemon may have to finish, or an earlier borrower.
  const auto is_shared = [](const std::shared_ptr<const Slot>& one) { return one.use_count() > 1; };
  if (slots_.empty() || std::ranges::any_of(slots_, is_shared)) return nullptr;
  const std::shared_ptr<const Slot>& slot = slots_.back();
  EMA_RETURN_IF_ERROR(slot->AwaitFilled());
  const Staging& largest = slot->aside ? *slot->aside : *slot;
  // With a count of its own, which tells when the borrower has let go.
  const auto owner = std::make_shared<std::shared_ptr<const Slot>>(slot);
  std::shared_ptr<const Mapping> mapping(owner, &largest.mapping);
  borrowed_ = mapping;
  return mapping;
}

}  // namespace ema
