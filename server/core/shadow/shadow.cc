#include "server/core/shadow/shadow.h"

#include <atomic>
#include <utility>

#include "common/base/status.h"

namespace ema {
namespace {

// No version is ever written over, so a reader shares its buffers, and the pool replaces them.
class SwappedShadow final : public Shadow {
 public:
  SwappedShadow(const Placement& placement, Version first) : Shadow(placement, std::move(first)) {}

  absl::StatusOr<ServedSnapshot> Snapshot(Look look, const SnapshotFilter& filter) override {
    EMA_ASSIGN_OR_RETURN(PendingSnapshot pending,
                         PendingSnapshot::Prepare(host(), look(), 0, filter, /*pin=*/true));
    return std::move(pending).Finish(host());
  }

  absl::StatusOr<Version> Pin(Look look) override {
    Version version = look();
    for (TrackVersion& track : version.tracks) {
      EMA_ASSIGN_OR_RETURN(track.buffer, version.pool->Pin(track.buffer, /*budget=*/nullptr));
    }
    return version;
  }

  absl::StatusOr<Claim> RoomToPin(const Version& version, size_t track) override {
    return version.pool->Pin(version.tracks[track].buffer, &host().budget());
  }

  std::optional<Version> HandOver(size_t /*tracks*/, int64_t /*track_bytes*/,
                                  absl::FunctionRef<void()> /*retire*/) override {
    return std::nullopt;
  }
};

// A reader copies the tracks out between two updates. Its memory is made ready first, so that the
// trainer waits for the copy alone. If a change of rules has moved the tracks by then, it starts
// again.
class InPlaceShadow final : public Shadow {
 public:
  InPlaceShadow(const Placement& placement, Version first) : Shadow(placement, std::move(first)) {}

  absl::StatusOr<ServedSnapshot> Snapshot(Look look, const SnapshotFilter& filter) override {
    while (true) {
      const Version before = look();
      EMA_ASSIGN_OR_RETURN(PendingSnapshot pending,
                           PendingSnapshot::Prepare(host(), before, 0, filter, /*pin=*/false));
      const ShadowGate::Turn turn = ReadersTurn();
      if (handed_over_) return BeingReplaced();
      if (look().layout == before.layout) return std::move(pending).Finish(placement().device());
    }
  }

  absl::StatusOr<Version> Pin(Look look) override {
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

  absl::StatusOr<Claim> RoomToPin(const Version& version, size_t /*track*/) override {
    return host().budget().Reserve(version.layout->track_bytes);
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

}  // namespace

std::unique_ptr<Shadow> Shadow::Create(const Placement& placement, Version first) {
  if (placement.mode == UpdateMode::kInPlace) {
    return std::make_unique<InPlaceShadow>(placement, std::move(first));
  }
  return std::make_unique<SwappedShadow>(placement, std::move(first));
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
  if (update.base()->pool != update.next().pool) placement_.KeepSpares(*update.base(), false);
  const MutexLock lock(mutex_);
  version_ = std::make_shared<const Version>(update.next());
}

absl::Status Shadow::CheckRoomForSpares() const {
  const std::shared_ptr<const Version> now = version();
  const auto lacking = [&] {
    const BufferPool::Usage usage = now->pool->usage();
    return placement_.buffers_per_track() * std::ssize(now->tracks) * now->layout->track_bytes -
           (usage.bytes - usage.reader_bytes);
  };
  if (lacking() <= 0) return absl::OkStatus();
  now->pool->FreeIdle();  // Or Reserve could make room by freeing spares that were counted on.
  return host().budget().Reserve(lacking()).status();
}

}  // namespace ema
