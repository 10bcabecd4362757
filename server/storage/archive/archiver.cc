#include "server/storage/archive/archiver.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "common/base/status.h"
#include "common/base/stopwatch.h"
#include "common/base/text.h"
#include "common/os/process_limits.h"
#include "common/os/thread_pool.h"
#include "common/tensor/shards.h"
#include "server/log/log.h"
#include "server/storage/files/version_folder.h"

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

// The budget is for the whole model. Equal shares keep the shards' archives alike.
int64_t BudgetOf(const Registration& run) {
  const int64_t budget = run.tracks.front().schedule.archive->budget_bytes;
  return budget > 0 ? std::max<int64_t>(budget / ShardName::Parse(run.name).count, 1) : 0;
}

// A run that has loaded a state can be asked for a step of the run that it left, until its first
// push removes those entries.
const Lineage& LineageUpTo(std::optional<int64_t> step, const SavedRun& present,
                           const ArchiveEntries& entries) {
  const Lineage& own = present.registration.saved->lineage;
  if (!step || *step <= present.mark.last_step) return own;
  for (const auto& entry : std::views::reverse(entries)) {
    const Lineage& other = entry->run().saved->lineage;
    if (entry->step() == *step && own.IsRelatedTo(other)) return other;
  }
  return own;
}

void LogRemoved(const char* event, const std::string& name, const absl::StatusOr<int>& removed) {
  if (!removed.ok()) {
    Log(LogLevel::kError, "archive_removal_failed",
        {{"model", name}, {"error", removed.status().message()}});
  } else if (*removed > 0) {
    Log(LogLevel::kInfo, event, {{"model", name}, {"removed", *removed}});
  }
}

}  // namespace

struct Archiver::Slot {
  Slot(StateFolder& state, const std::string& model)
      : name(model), folder(std::in_place, state, model) {}

  const std::string name;

  Mutex disk;  // Guards the next two. Taken before the archiver's lock, which guards the rest.
  std::optional<ArchiveFolder> folder;
  std::vector<std::string> damage;  // Found while loading, and not yet told to a reader.

  ArchiveEntries entries;
  int64_t erasures = 0;  // Changed under both locks.
  int64_t jobs_made = 0;
  int64_t jobs_done = 0;
  std::string run_id;  // Which the next three are about.
  int64_t missed = 0;
  std::string error;
  std::vector<std::string> warnings;
};

Archiver::Archiver(Registry& registry, StateFolder& state)
    : registry_(registry), state_(state), thread_([this] { Run(); }) {}

Archiver::~Archiver() {
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
    changed_.NotifyAll();
  }
  thread_.join();
}

std::shared_ptr<Archiver::Slot> Archiver::SlotOf(const std::string& name) {
  const MutexLock lock(mutex_);
  std::shared_ptr<Slot>& slot = slots_[name];
  if (!slot) slot = std::make_shared<Slot>(state_, name);
  return slot;
}

absl::Status Archiver::LoadFolder(Slot& slot) {
  std::vector<std::string> damage;
  absl::Status status = slot.folder->Load(damage);
  for (std::string& text : damage) {
    Log(LogLevel::kWarning, "archive_damaged", {{"model", slot.name}, {"error", text}});
    slot.damage.push_back(std::move(text));
  }
  return status;
}

void Archiver::Publish(Slot& slot) {
  ArchiveEntries entries = slot.folder->entries();
  const MutexLock lock(mutex_);
  slot.entries.swap(entries);
}

void Archiver::Load(const std::string& name) {
  const std::shared_ptr<Slot> slot = SlotOf(name);
  const MutexLock disk(slot->disk);
  if (const absl::Status status = LoadFolder(*slot); !status.ok()) {
    Log(LogLevel::kError, "archive_unreadable", {{"model", name}, {"error", status.message()}});
  }
  Publish(*slot);
}

bool Archiver::HasRoom(const Slot& slot) const {
  return slot.jobs_made - slot.jobs_done < kEntriesForAnyModel ||
         (waiting_bytes_ < kMostWaitingBytes && jobs_.size() < kMostWaitingEntries);
}

void Archiver::NoteMissed(Slot& slot, int64_t step, absl::string_view reason) {
  Log(LogLevel::kError, "archive_missed",
      {{"model", slot.name}, {"step", step}, {"error", reason}});
  const MutexLock lock(mutex_);
  ++slot.missed;
  // The trainer hears of the first, second, fourth and so on.
  if ((slot.missed & (slot.missed - 1)) == 0) {
    slot.warnings.push_back(absl::StrCat("step ", step, " is missing from the archive (",
                                         slot.missed, " so far): ", Printable(reason)));
  }
  slot.error = Printable(reason);
}

std::vector<std::string> Archiver::AfterPush(const std::string& name, Model& model) {
  const std::optional<ArchiveDuty> taken = model.run().TakeArchiveDuty();
  if (!taken) return {};
  const ArchiveDuty& duty = *taken;
  const std::shared_ptr<Slot> slot = SlotOf(name);
  if (duty.entry || duty.rewind_to) {
    const RunMark mark = model.run().Mark();
    Job job{slot, 0, model.run().lineage(), duty.rewind_to, {}, &registry_.devices().host()};
    bool room = false;
    {
      const MutexLock lock(mutex_);
      if (std::exchange(slot->run_id, mark.identity.run_id) != mark.identity.run_id) {
        slot->missed = 0;
        slot->error.clear();
      }
      job.erasures = slot->erasures;
      room = HasRoom(*slot);
    }
    if (!registry_.Find(name).ok()) return {};  // Its folder may have been erased already.
    if (duty.entry && !room) {
      NoteMissed(*slot, mark.step, "the disk cannot keep up; raise archive_every");
    } else if (duty.entry) {
      const absl::StatusOr<SavedRun> run = model.pins().Capture();
      registry_.RequestTending();
      if (run.ok()) job.run = ArchivedTracks(*run);
      if (!run.ok()) NoteMissed(*slot, mark.step, run.status().message());
    }
    if (job.run || job.rewind_to) {
      const MutexLock lock(mutex_);
      waiting_bytes_ += BytesIn(job.run);
      ++slot->jobs_made;
      jobs_.push_back(std::move(job));
      changed_.NotifyAll();
    }
  }
  const MutexLock lock(mutex_);
  return std::exchange(slot->warnings, {});
}

void Archiver::Do(const Job& job) {
  Slot& slot = *job.slot;
  if (slot.erasures != job.erasures) return;
  const absl::Status loaded = LoadFolder(slot);
  ArchiveFolder& folder = *slot.folder;
  if (loaded.ok()) {
    LogRemoved("archive_rewound", slot.name, folder.Rewind(job.lineage, job.rewind_to));
  }
  if (!job.run) return;
  const Stopwatch time;
  absl::StatusOr<std::shared_ptr<const ArchiveEntry>> entry =
      loaded.ok() ? CatchBadAlloc([&] { return folder.Write(*job.run, *job.host); }) : loaded;
  if (!entry.ok()) {
    NoteMissed(slot, job.run->mark.step, entry.status().message());
    return;
  }
  Log(LogLevel::kInfo, "archived",
      {{"model", slot.name},
       {"step", (*entry)->step()},
       {"bytes", (*entry)->manifest.bytes()},
       {"seconds", time.Seconds()}});
  if (const int64_t budget = BudgetOf(job.run->registration); budget > 0) {
    LogRemoved("archive_thinned", slot.name, folder.Thin(job.lineage, budget));
  }
  const MutexLock lock(mutex_);
  slot.error.clear();
}

void Archiver::Run() {
  while (true) {
    Job job;
    {
      const MutexLock lock(mutex_);
      while (jobs_.empty() && !stopping_) changed_.Wait(mutex_);
      if (jobs_.empty()) return;
      job = std::move(jobs_.front());
      jobs_.pop_front();
    }
    {
      const MutexLock disk(job.slot->disk);
      RunGently([&] { Do(job); });
      Publish(*job.slot);
    }
    const int64_t bytes = BytesIn(job.run);
    job.run.reset();
    registry_.RequestTending();
    const MutexLock lock(mutex_);
    waiting_bytes_ -= bytes;
    ++job.slot->jobs_done;
    changed_.NotifyAll();
  }
}

void Archiver::Flush(const std::string& name) {
  const MutexLock lock(mutex_);
  const auto found = slots_.find(name);
  if (found == slots_.end()) return;
  const std::shared_ptr<const Slot> slot = found->second;
  for (const int64_t made = slot->jobs_made; slot->jobs_done < made;) changed_.Wait(mutex_);
}

absl::StatusOr<Synthesized> Archiver::Synthesize(const SavedRun& present,
                                                 const SynthesisRequest& request, HostDevice& host,
                                                 MixProgress progress) {
  const std::string& name = present.registration.name;
  const std::shared_ptr<Slot> slot = SlotOf(name);
  Flush(name);
  std::vector<std::string> damage;
  while (true) {
    std::optional<Synthesis> synthesis;
    absl::Status status;
    {
      const MutexLock disk(slot->disk);
      EMA_RETURN_IF_ERROR(LoadFolder(*slot));
      Publish(*slot);
      for (std::string& text : std::exchange(slot->damage, {})) damage.push_back(std::move(text));
      const ArchiveEntries& all = slot->folder->entries();
      absl::StatusOr<Synthesis> planned = Synthesis::Plan(
          present, ArchiveFolder::Of(all, LineageUpTo(request.step, present, all)), request);
      if (!planned.ok()) {
        return damage.empty() ? planned.status() : WithContext(planned.status(), damage.back());
      }
      status = synthesis.emplace(*std::move(planned)).Open(state_.files());
    }
    absl::StatusOr<Synthesized> result = status.ok() ? synthesis->Run(host, progress) : status;
    if (result.ok()) {
      for (Synthesized::Average& average : result->averages) {
        for (const std::string& text : damage) average.warnings.push_back(Printable(text));
      }
    }
    if (synthesis->damaged().empty()) return result;
    const MutexLock disk(slot->disk);
    damage.push_back(slot->folder->SetAside(synthesis->damaged(), result.status().message()));
    Log(LogLevel::kWarning, "archive_damaged", {{"model", name}, {"error", damage.back()}});
  }
}

void Archiver::Erase(const std::string& name, absl::FunctionRef<void()> erase) {
  std::shared_ptr<Slot> slot;
  {
    const MutexLock lock(mutex_);
    if (const auto found = slots_.find(name); found != slots_.end()) slot = found->second;
  }
  if (!slot) {
    erase();
    return;
  }
  const MutexLock disk(slot->disk);
  erase();
  slot->folder.emplace(state_, name);
  slot->damage.clear();
  const MutexLock lock(mutex_);
  ++slot->erasures;
  slot->entries.clear();
}

void Archiver::Forget(const std::string& name) {
  const MutexLock lock(mutex_);
  const auto found = slots_.find(name);
  if (found != slots_.end() && found->second.use_count() == 1) slots_.erase(found);
}

void Archiver::ForgetRemoved(Slot& slot) {
  const ArchiveEntries entries = slot.folder->entries();
  for (const auto& entry : entries) {
    if (!IsRemoved(state_.files(), entry->path)) continue;
    slot.folder->Forget(entry->path);
    NoteMissed(slot, entry->step(), entry->path + " was removed");
  }
  Publish(slot);
}

void Archiver::Audit() {
  std::vector<std::pair<std::shared_ptr<Slot>, std::string>> oldest;
  {
    const MutexLock lock(mutex_);
    for (const auto& [name, slot] : slots_) {
      if (!slot->entries.empty()) oldest.emplace_back(slot, slot->entries.front()->path);
    }
  }
  // The oldest stands for all, since the rest are looked at whenever they are used.
  for (const auto& [slot, path] : oldest) {
    if (!IsRemoved(state_.files(), path)) continue;
    const MutexLock disk(slot->disk);
    ForgetRemoved(*slot);
  }
}

void Archiver::Describe(const Model& model, ModelStats& stats) const {
  ArchiveEntries entries;
  {
    const MutexLock lock(mutex_);
    const auto found = slots_.find(stats.name);
    if (found == slots_.end()) return;
    const Slot& slot = *found->second;
    entries = slot.entries;
    if (slot.run_id == stats.run_id) {
      stats.archive_missed = slot.missed;
      stats.archive_error = slot.error;
    }
  }
  entries = ArchiveFolder::Of(entries, model.run().lineage());
  for (const auto& entry : entries) stats.archived_steps.push_back(entry->step());
  stats.archive_bytes = BytesOnDisk(entries);
}

}  // namespace ema
