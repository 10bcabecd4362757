#include "server/core/shadow/shadow.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "common/base/status.h"
#include "server/core/shadow/shared_shadow.h"

namespace ema {
namespace {

// A reader copies the tracks out between two updates. Its memory is made ready first, so that the
// trainer waits for the copy alone. If a change of rules has moved the tracks by then, it starts
// again.
class InPlaceShadow final : public Shadow {
 public:
  InPlaceShadow(const Placement& placement, Version first) : Shadow(placement, std::move(first)) {}

  absl::StatusOr<ServedSnapshot> Snapshot(Look look, const SnapshotFilter& filter) override {
    while (true) {
      const Version before = look();
      EMA_ASSIGN_OR_RETURN(
          PendingSnapshot pending,
          PendingSnapshot::Prepare(host(), before, 0, filter, /*is_pinned=*/false));
      const ShadowGate::Turn turn = ReadersTurn();
      if (handed_over_) return BeingReplaced();
      const Version now = look();
      if (now.layout != before.layout) continue;
      return std::move(pending).Finish(placement().device(), now.tracks[0]);
    }
  }

  absl::StatusOr<Version> Pin(Look look, Pinner /*pinner*/) override {
    while (true) {
      const Version before = look();
      EMA_ASSIGN_OR_RETURN(Version copy, AllocateVersion(host(), *before.layout,
                                                         before.tracks.size(), before.constants));
      const ShadowGate::Turn turn = ReadersTurn();
      if (handed_over_) return BeingReplaced();
      const Version now = look();
      if (now.layout != before.layout) continue;
      EMA_RETURN_IF_ERROR(placement().CopyOut(now, copy));
      return copy;
    }
  }

  absl::StatusOr<Claim> RoomToPin() override {
    const std::shared_ptr<const Version> now = version();
    return host().budget().Reserve(std::ssize(now->tracks) * now->layout->track_bytes);
  }

  std::optional<Version> HandOver(size_t tracks, int64_t track_bytes,
                                  absl::FunctionRef<void()> retire) override {
    const ShadowGate::Turn turn = TrainersTurn();
    Version now = *version();
    if (now.tracks.size() != tracks || now.layout->track_bytes != track_bytes ||
        handed_over_.exchange(true)) {
      return std::nullopt;
    }
    retire();
    return now;
  }

 private:
  static absl::Status BeingReplaced() { return absl::AbortedError("it is being replaced"); }

  std::atomic<bool> handed_over_ = false;
};

// Nothing writes to it, so there is nothing to pin.
class ShelvedShadow final : public Shadow {
 public:
  ShelvedShadow(const Placement& placement, Version first) : Shadow(placement, std::move(first)) {}

  absl::StatusOr<ServedSnapshot> Snapshot(Look look, const SnapshotFilter& filter) override {
    EMA_ASSIGN_OR_RETURN(const Version now, Pin(look, Pinner::kReader));
    EMA_ASSIGN_OR_RETURN(PendingSnapshot pending,
                         PendingSnapshot::Prepare(host(), now, 0, filter, /*is_pinned=*/true));
    return std::move(pending).Finish(host(), now.tracks[0]);
  }

  absl::StatusOr<Version> Pin(Look look, Pinner /*pinner*/) override {
    if (!version()->constants) return ShelvedMeanwhile();
    return look();
  }

  absl::StatusOr<Claim> RoomToPin() override { return Claim(); }
};

}  // namespace

absl::Status ShelvedMeanwhile() {
  return absl::AbortedError("another run of it has ended during this call; try again");
}

std::unique_ptr<Shadow> Shadow::Create(const Placement& placement, Version first) {
  if (placement.mode == UpdateMode::kInPlace) {
    return std::make_unique<InPlaceShadow>(placement, std::move(first));
  }
  if (placement.mode == UpdateMode::kNever) {
    return std::make_unique<ShelvedShadow>(placement, std::move(first));
  }
  return std::make_unique<SharedShadow>(placement, std::move(first));
}

std::shared_ptr<const Version> Shadow::version() const {
  const MutexLock lock(mutex_);
  return version_;
}

void Shadow::Describe(ModelStats& stats) const {
  const std::shared_ptr<const Version> now = version();
  const BufferPool::Usage usage = now->pool->usage();
  stats.step = now->step();
  stats.tensors = std::ssize(now->layout->manifest);
  stats.device = placement_.device().name();
  stats.bytes_held = usage.bytes + now->layout->constant_bytes;
  stats.reader_bytes = usage.reader_bytes;
  for (size_t i = 0; i < stats.tracks.size(); ++i) {
    stats.tracks[i].step = now->tracks[i].progress.step;
    stats.tracks[i].bytes = now->layout->track_bytes;
  }
}

void Shadow::Publish(const Update& update) {
  // A reservation or a checkpoint may keep the pool of the old rules, but has no use for spares.
  if (update.base()->pool != update.next().pool) update.base()->pool->SetReserve(0);
  const MutexLock lock(mutex_);
  version_ = std::make_shared<const Version>(update.next());
  took_spares_ = update.can_be_dropped();
  SetReserve();
}

void Shadow::SetSlides(bool slides) {
  const MutexLock lock(mutex_);
  slides_ = slides;
  took_spares_.reset();
  SetReserve();
}

absl::Status Shadow::MoveToStart() {
  for (size_t i = 0; i < version()->tracks.size(); ++i) {
    Version moved = *version();
    TrackVersion& track = moved.tracks[i];
    if (track.offset == 0) continue;
    EMA_ASSIGN_OR_RETURN(const std::shared_ptr<Buffer> buffer, moved.pool->Acquire());
    std::copy_n(track.data(), moved.layout->track_bytes, buffer->data());
    track = {buffer, track.progress};
    const MutexLock lock(mutex_);
    version_ = std::make_shared<const Version>(std::move(moved));
  }
  return absl::OkStatus();
}

void Shadow::KeepSpares(bool keep) {
  const MutexLock lock(mutex_);
  keeps_spares_ = keep;
  SetReserve();
}

void Shadow::SetReserve() {
  const bool keeps = keeps_spares_ && placement_.mode == UpdateMode::kShared;
  const int each = slides_ && !took_spares_.value_or(false) ? 1 : 2;
  version_->pool->SetReserve(keeps ? each * static_cast<int>(version_->tracks.size()) : 0);
}

bool Shadow::IsSliding() const {
  const MutexLock lock(mutex_);
  return slides_ && keeps_spares_;
}

bool Shadow::has_moved() const {
  const MutexLock lock(mutex_);
  return took_spares_.has_value();
}

absl::Status Shadow::CheckRoomForSpares() const {
  if (placement_.mode != UpdateMode::kShared) return absl::OkStatus();
  const std::shared_ptr<const Version> now = version();
  const auto lacking = [&] {
    const BufferPool::Usage usage = now->pool->usage();
    return 2 * std::ssize(now->tracks) * now->layout->track_bytes -
           (usage.bytes - usage.reader_bytes);
  };
  if (lacking() <= 0) return absl::OkStatus();
  now->pool->FreeIdle();  // Or Reserve could make room by freeing spares that were counted on.
  return host().budget().Reserve(lacking()).status();
}

}  // namespace ema
