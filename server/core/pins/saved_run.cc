// The methods of Model that checkpoints and archives use.

#include "server/core/pins/saved_run.h"

#include <utility>

#include "common/base/status.h"
#include "server/core/model/model.h"

namespace ema {

RunMark Model::MarkLocked() const {
  return {{stats_.run_id, tracker_id_, since_},
          StateForReaders(),
          transient_,
          stats_.step,
          last_step_,
          version_};
}

RunMark Model::Mark() const {
  const MutexLock lock(mutex_);
  return MarkLocked();
}

bool Model::IsArchived() const {
  const MutexLock lock(mutex_);
  return ArchivedSchedule(tracks_) != nullptr;
}

ArchiveDuty Model::TakeArchiveDuty() {
  const MutexLock lock(mutex_);
  return std::exchange(archive_duty_, {});
}

SavedRun SavedRun::ArchivedTracks() const {
  SavedRun run = *this;
  for (size_t i = registration.tracks.size(); i-- > 0;) {
    if (registration.tracks[i].schedule.archive) continue;
    const auto erase = [i](auto& all) { all.erase(all.begin() + static_cast<ptrdiff_t>(i)); };
    erase(run.registration.tracks);
    erase(run.registration.saved->tracks);
    if (version.layout) erase(run.version.tracks);
  }
  return run;
}

SavedRun Model::TakeRun() const {
  SavedRun run;
  Registration& registration = run.registration;
  {
    const MutexLock lock(mutex_);
    run.mark = MarkLocked();
    run.version = *version_;
    registration.name = stats_.name;
    registration.tracks = tracks_;
    registration.saved = {
        .step = last_step_, .samples = last_samples_, .imported = imported_, .lineage = lineage_};
  }
  registration.recovery = run.mark.identity;
  registration.shadow = run.version.layout->shadow;
  registration.device = placement_.gpu != nullptr ? placement_.gpu->uuid() : "cpu";
  for (const TrackVersion& track : run.version.tracks) {
    registration.saved->tracks.push_back(track.progress);
  }
  return run;
}

SavedRun Model::Describe() const {
  SavedRun run = TakeRun();
  const std::shared_ptr<const Layout> layout = std::exchange(run.version, {}).layout;
  run.registration.manifest = layout->manifest;
  return run;
}

absl::StatusOr<SavedRun> Model::Capture(bool at_rest) {
  SavedRun run = TakeRun();
  if (!placement_.in_place() && !at_rest) {
    for (TrackVersion& track : run.version.tracks) {
      EMA_ASSIGN_OR_RETURN(track.buffer, run.version.pool->Hold(track.buffer));
    }
  }
  while (placement_.in_place()) {
    // The memory is made ready first, so that the trainer waits for the copy alone.
    const std::shared_ptr<const Layout> layout = run.version.layout;
    EMA_ASSIGN_OR_RETURN(Version copy,
                         AllocateVersion(*placement_.host, *layout, run.version.tracks.size(),
                                         run.version.constants));
    const ShadowGate::Turn turn(gate_, ShadowGate::Caller::kReader);
    {
      const MutexLock lock(mutex_);
      if (handed_over_) return absl::AbortedError("it is being replaced");
    }
    run = TakeRun();
    if (run.version.layout != layout) continue;  // A change of rules has moved the tracks.
    std::vector<Conversion> copies;
    for (size_t i = 0; i < copy.tracks.size(); ++i) {
      copy.tracks[i].progress = run.version.tracks[i].progress;
      copies.push_back({run.version.tracks[i].buffer->data(), Dtype::kUInt8,
                        copy.tracks[i].buffer->data(), Dtype::kUInt8, layout->track_bytes});
    }
    // A GPU that has failed refuses this, so a half-made update is never saved.
    EMA_RETURN_IF_ERROR(placement_.gpu->CopyOut(copies).status());
    run.version = std::move(copy);
    break;
  }
  run.registration.manifest = run.version.layout->manifest;
  return run;
}

}  // namespace ema
