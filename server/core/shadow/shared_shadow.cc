#include "server/core/shadow/shared_shadow.h"

#include "common/base/status.h"
#include "server/compute/headroom.h"

namespace ema {
namespace {

// About 0.1 ms, which is the most that an update waits for a copy.
constexpr int64_t kElementsInTurn = int64_t{1} << 18;
// The first try begins at any time, and the others when an update has just ended. After so many, a
// copy pins the track until it is made, or without room for that, is refused.
constexpr int kTriesBeforePin = 3;
constexpr int kMostTries = 10;

}  // namespace

Room SharedShadow::RoomFor(Pinner pinner) const {
  if (pinner == Pinner::kPromised) return {};
  // Before its first push, the trainer has yet to allocate its slot.
  return {&host().budget(),
          version()->layout->track_bytes / (has_moved() ? kTrainerMemoryParts : 1)};
}

std::optional<Version> SharedShadow::TryPin(Look look, Holder holder, bool needs_replacements,
                                            std::vector<std::shared_ptr<Buffer>>& replacements) {
  const ShadowGate::Turn turn = ReadersTurn();
  Version pinned = look();
  for (TrackVersion& track : pinned.tracks) track.buffer = pinned.pool->Pin(track.buffer, holder);
  if (needs_replacements && pinned.pool->CountUnheld() < std::ssize(version()->tracks)) {
    return std::nullopt;
  }
  replacements.clear();  // The next update finds them free.
  return pinned;
}

absl::StatusOr<Version> SharedShadow::PinWithReplacements(Look look, Holder holder,
                                                          const Room& room) {
  const MutexLock one_at_a_time(replacing_);
  std::vector<std::shared_ptr<Buffer>> replacements;
  while (true) {
    std::optional<Version> pinned = TryPin(look, holder, IsSliding(), replacements);
    if (pinned) return *std::move(pinned);
    const std::shared_ptr<BufferPool> pool = version()->pool;
    EMA_ASSIGN_OR_RETURN(replacements.emplace_back(), pool->Grow(room));
  }
}

absl::StatusOr<Version> SharedShadow::Pin(Look look, Pinner pinner) {
  const Holder holder = pinner == Pinner::kDisk ? Holder::kDisk : Holder::kReader;
  const bool is_sliding = IsSliding();
  const bool can_do_without = is_sliding && (pinner == Pinner::kDisk || pinner == Pinner::kTrainer);
  const Room room = RoomFor(pinner);
  absl::StatusOr<Version> pinned;
  if (is_sliding && pinner != Pinner::kTrainer) {
    pinned = PinWithReplacements(look, holder, room);
    if (!can_do_without) EMA_RETURN_IF_ERROR(pinned.status());
  }
  if (!pinned.ok()) {
    std::vector<std::shared_ptr<Buffer>> none;
    pinned = TryPin(look, holder, /*needs_replacements=*/false, none).value_or(Version());
  }
  // A run that takes spare buffers needs those as well.
  BufferPool& pool = *pinned->pool;
  if (pinner == Pinner::kReader) {
    EMA_RETURN_IF_ERROR(pool.AdmitReader(host().budget()));
  } else if (!can_do_without) {
    EMA_RETURN_IF_ERROR(pool.Replenish());
  } else if (pinner == Pinner::kDisk) {
    pool.Replenish(room).IgnoreError();
  }
  return pinned;
}

absl::StatusOr<Claim> SharedShadow::RoomToPin() {
  absl::StatusOr<Version> pinned = Pin([&] { return *version(); }, Pinner::kReader);
  EMA_RETURN_IF_ERROR(NoRoomForSnapshot(pinned.status()));
  return std::make_shared<const Version>(*std::move(pinned));
}

absl::StatusOr<Version> SharedShadow::PinForSnapshot(Look look, const SnapshotFilter& filter) {
  const bool is_trainers = filter.past_budget || (filter.by_trainer && IsSliding());
  // What the trainer holds may overdraw the budget, but not again and again.
  if (is_trainers && !filter.past_budget) {
    EMA_RETURN_IF_ERROR(NoRoomForSnapshot(host().budget().Reserve(0).status()));
  }
  absl::StatusOr<Version> pinned = Pin(look, is_trainers ? Pinner::kTrainer : Pinner::kReader);
  EMA_RETURN_IF_ERROR(NoRoomForSnapshot(pinned.status()));
  return pinned;
}

absl::StatusOr<ServedSnapshot> SharedShadow::Snapshot(Look look, const SnapshotFilter& filter) {
  while (IsSmallerAsCopy(*version()->layout, filter)) {
    EMA_ASSIGN_OR_RETURN(std::optional<ServedSnapshot> copy, Copy(look, filter));
    if (copy) return *std::move(copy);
  }
  const absl::StatusOr<Version> pinned = PinForSnapshot(look, filter);
  if (absl::IsResourceExhausted(pinned.status()) &&
      IsSmallerAsCopy(*version()->layout, {.dtype = Dtype::kBFloat16})) {
    return WithAdvice(pinned.status(), "a snapshot with the dtype bfloat16 needs less");
  }
  EMA_RETURN_IF_ERROR(pinned.status());
  EMA_ASSIGN_OR_RETURN(PendingSnapshot pending,
                       PendingSnapshot::Prepare(host(), *pinned, 0, filter, /*is_pinned=*/true));
  return std::move(pending).Finish(host(), pinned->tracks[0]);
}

absl::StatusOr<std::optional<ServedSnapshot>> SharedShadow::Copy(Look look,
                                                                 const SnapshotFilter& filter) {
  Version before = look();
  before.tracks[0].buffer.reset();  // Or an update could not have it as a spare meanwhile.
  EMA_ASSIGN_OR_RETURN(PendingSnapshot pending,
                       PendingSnapshot::Prepare(host(), before, 0, filter, /*is_pinned=*/false));
  for (int tries = 1; version()->layout == before.layout; ++tries) {
    EMA_ASSIGN_OR_RETURN(auto copy, CopyBetweenUpdates(look, *before.layout, pending));
    if (copy) return copy;
    pending.Rewind();
    if (tries < kTriesBeforePin) continue;
    const absl::StatusOr<Version> pinned = PinForSnapshot(look, filter);
    if (pinned.ok() && pinned->layout == before.layout) {
      return std::move(pending).Finish(host(), pinned->tracks[0]);
    }
    if (!pinned.ok() && tries >= kMostTries) {
      return WithAdvice(pinned.status(),
                        "a copy would need less, but the updates leave no time for one; raise the "
                        "schedule's `every`");
    }
  }
  return std::nullopt;
}

absl::StatusOr<std::optional<ServedSnapshot>> SharedShadow::CopyBetweenUpdates(
    Look look, const Layout& layout, PendingSnapshot& pending) {
  for (std::optional<int64_t> step;;) {
    const ShadowGate::Turn turn = ReadersTurn();
    const Version now = look();
    const TrackVersion& track = now.tracks[0];
    if (now.layout.get() != &layout || step.value_or(track.progress.step) != track.progress.step) {
      return std::nullopt;
    }
    step = track.progress.step;
    EMA_ASSIGN_OR_RETURN(const bool has_all, pending.CopySome(host(), track, kElementsInTurn));
    if (has_all) return std::move(pending).Finish(host(), track);
  }
}

}  // namespace ema
