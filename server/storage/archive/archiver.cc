#include "server/storage/archive/archiver.h"

#include <algorithm>
#include <utility>

#include "common/os/thread_pool.h"

namespace ema {
namespace {

// A model may always have this many entries in memory, the one being written included. It may have
// more while all models together are within the other two.
constexpr int64_t kEntriesForAnyModel = 2;
constexpr int64_t kMostWaitingBytes = int64_t{256} << 20;
constexpr size_t kMostWaitingEntries = 1024;

int64_t BytesIn(const std::optional<SavedRun>& run) {
  return run ? run->version.layout->track_bytes * std::ssize(run->version.tracks) : 0;
}

}  // namespace

Archiver::~Archiver() {
  const MutexLock lock(mutex_);
  while (!queue_.empty()) job_done_.Wait(mutex_);
}

std::shared_ptr<ModelArchive> Archiver::Of(const std::string& name) {
  return archives_.Get(name, [&] {
    return std::make_shared<ModelArchive>(state_, registry_.devices().host(), name);
  });
}

bool Archiver::HasRoom(const std::shared_ptr<ModelArchive>& archive) const {
  const MutexLock lock(mutex_);
  return (queued_bytes_ < kMostWaitingBytes && queue_.size() <= kMostWaitingEntries) ||
         std::ranges::count(queue_, archive, &Waiting::archive) < kEntriesForAnyModel;
}

std::vector<std::string> Archiver::AfterPush(const std::string& name, Model& model) {
  const std::optional<ArchiveDuty> duty = model.run().TakeArchiveDuty();
  if (!duty) return {};
  const std::shared_ptr<ModelArchive> archive = Of(name);
  if (!duty->entry && !duty->rewind_to) return archive->TakeWarnings();
  const RunMark mark = model.run().Mark();
  ModelArchive::Job job{archive->Begin(mark.identity.run_id), model.run().lineage(),
                        duty->rewind_to};
  if (!registry_.Find(name).ok()) return {};  // Its folder may have been erased already.
  if (duty->entry && !HasRoom(archive)) {
    archive->NoteMissed(mark.step, "the disk cannot keep up; raise archive_every");
  } else if (duty->entry) {
    const absl::StatusOr<SavedRun> run = model.pins().Capture();
    registry_.RequestTending();
    if (run.ok()) job.run = ArchivedTracks(*run);
    if (!run.ok()) archive->NoteMissed(mark.step, run.status().message());
  }
  if (job.run || job.rewind_to) {
    const MutexLock lock(mutex_);
    queued_bytes_ += BytesIn(job.run);
    queue_.push_back({archive, std::move(job)});
    writer_.Request();
  }
  return archive->TakeWarnings();
}

bool Archiver::DoFirst() {
  Waiting first;
  {
    const MutexLock lock(mutex_);
    if (queue_.empty()) return false;
    first = {queue_.front().archive, std::move(queue_.front().job)};
  }
  RunGently([&] { first.archive->Do(first.job); });
  const int64_t bytes = BytesIn(first.job.run);
  first = {};
  registry_.RequestTending();
  const MutexLock lock(mutex_);
  queue_.pop_front();
  queued_bytes_ -= bytes;
  ++jobs_done_;
  job_done_.NotifyAll();
  return true;
}

void Archiver::Unshelve(const std::string& name) {
  const std::shared_ptr<ModelArchive> archive = archives_.Find(name);
  if (archive && archive->is_shelved()) archive->Load();
}

void Archiver::Flush(const std::string& name) {
  const std::shared_ptr<ModelArchive> archive = archives_.Find(name);
  const MutexLock lock(mutex_);
  const auto last = std::ranges::find(queue_.rbegin(), queue_.rend(), archive, &Waiting::archive);
  for (const int64_t due = jobs_done_ + (queue_.rend() - last); jobs_done_ < due;)
    job_done_.Wait(mutex_);
}

}  // namespace ema
