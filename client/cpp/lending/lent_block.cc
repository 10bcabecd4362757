#include "client/cpp/lending/lent_block.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <set>
#include <utility>

#include "common/base/status.h"
#include "common/tensor/tensor.h"

namespace ema {

// The blocks that are shared. A plain mutex, since fork's handlers hold it.
struct LentBlock::All {
  std::mutex mutex;
  std::set<LentBlock*> blocks;
  std::atomic<bool> has_copies = false;

  static All& Get() {
    static All* const all = [] {
      pthread_atfork(BeforeFork, [] { Get().mutex.unlock(); }, InChild);
      return new All();
    }();
    return *all;
  }

  // The child could not make the copy itself: the parent trains on at once.
  static void BeforeFork() {
    Get().mutex.lock();
    for (LentBlock* block : Get().blocks) block->UpdateCopy().IgnoreError();
    Get().has_copies = true;
  }

  static void InChild() {
    for (LentBlock* block : Get().blocks) {
      Mapping& mapping = block->mapping_;
      if (block->copy_.data() != nullptr && mapping.TakePagesOf(block->copy_)) continue;
      // With no memory for a copy, at least keep the child's writes from the parent.
      if (mmap(mapping.data(), mapping.size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED,
               block->region_->fd.get(), block->offset_) == MAP_FAILED) {
        std::abort();  // Going on could corrupt the parent's training.
      }
    }
    Get().blocks.clear();
    Get().mutex.unlock();
  }
};

absl::StatusOr<std::vector<std::shared_ptr<LentBlock>>> LentBlock::Allocate(
    const std::vector<int64_t>& sizes) {
  const auto padded = [](int64_t size) { return RoundUp(std::max<int64_t>(size, 1), PageSize()); };
  std::vector<std::shared_ptr<LentBlock>> blocks;
  if (sizes.empty()) return blocks;
  int64_t total = 0;
  for (const int64_t size : sizes) total += padded(size);
  EMA_ASSIGN_OR_RETURN(const auto region, SharedRegion::Create("ema-lent", total, false));
  int64_t offset = 0;
  for (const int64_t size : sizes) {
    EMA_ASSIGN_OR_RETURN(Mapping mapping, Mapping::OfFile(region->fd, padded(size),
                                                          Mapping::Access::kWrite, offset));
    blocks.emplace_back(new LentBlock(region, offset, std::move(mapping)));
    offset += padded(size);
  }
  return blocks;
}

LentBlock::LentBlock(std::shared_ptr<const SharedRegion> region, int64_t offset, Mapping mapping)
    : region_(std::move(region)), offset_(offset), mapping_(std::move(mapping)) {
  const std::lock_guard lock(All::Get().mutex);
  All::Get().blocks.insert(this);
}

LentBlock::~LentBlock() {
  const std::lock_guard lock(All::Get().mutex);
  LeaveRegion();
}

void LentBlock::DropForkCopies() {
  All& all = All::Get();
  if (!all.has_copies.exchange(false)) return;
  const std::lock_guard lock(all.mutex);
  for (LentBlock* block : all.blocks) block->copy_ = Mapping();
}

absl::Status LentBlock::MakePrivate() {
  const std::lock_guard lock(All::Get().mutex);
  if (!region_) return absl::OkStatus();
  EMA_RETURN_IF_ERROR(UpdateCopy());
  if (!mapping_.TakePagesOf(copy_)) return ErrnoError("cannot move weights out of shared memory");
  LeaveRegion();
  return absl::OkStatus();
}

absl::Status LentBlock::UpdateCopy() {
  if (copy_.data() == nullptr) {
    EMA_ASSIGN_OR_RETURN(copy_, Mapping::Anonymous(mapping_.size()));
    copy_.Prefault();
  } else if (std::memcmp(copy_.data(), mapping_.data(), mapping_.size()) == 0) {
    return absl::OkStatus();
  }
  std::memcpy(copy_.data(), mapping_.data(), mapping_.size());
  return absl::OkStatus();
}

void LentBlock::LeaveRegion() {
  // In a forked child the block is not listed, and the region's pages are the parent's weights.
  if (All::Get().blocks.erase(this) != 0) {
    fallocate(region_->fd.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset_,
              mapping_.size());
  }
  region_.reset();
}

}  // namespace ema
