#include "server/storage/checkpoint/backlog.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <set>
#include <utility>
#include <vector>

#include "server/log/log.h"

namespace ema {
namespace {

// A model may always have one pin that waits, beside the one being written. It may have more, up to
// the first of these, while all models together are within the other two and within the budget.
// `close()` waits for a model's pins, and each buffer takes a descriptor.
constexpr int64_t kMostWaiting = 32;
constexpr int64_t kMostBytes = int64_t{256} << 20;
constexpr int64_t kMostBuffers = 256;
// A job that has not reached its target in this time counts as paused.
constexpr double kPauseSeconds = 0.1;

int64_t BytesIn(const Version& version) {
  return version.layout->track_bytes * std::ssize(version.tracks);
}

int64_t LastStep(const Model& model) { return model.run().Mark().last_step; }

int64_t FurthestStep(const Models& shards) {
  int64_t furthest = 0;
  for (const auto& [name, shard] : shards) furthest = std::max(furthest, LastStep(*shard));
  return furthest;
}

}  // namespace

// Of the roundest multiple that a push has reached, since one with a gap may pass several.
int Backlog::Roundness(int64_t before, int64_t step) const {
  if (steps_ == 0) return 0;
  return std::bit_width(static_cast<uint64_t>(before / steps_) ^
                        static_cast<uint64_t>(step / steps_));
}

const Backlog::OfModel* Backlog::Find(const std::shared_ptr<Model>& model) const {
  const auto found = models_.find(model);
  return found == models_.end() ? nullptr : &found->second;
}

bool Backlog::HasRoom(const OfModel& own, const Version& version) const {
  const int64_t waiting = std::ranges::count(own.pins, false, &Pin::begun);
  if (waiting == 0) return true;
  int64_t bytes = BytesIn(version);
  int64_t buffers = std::ssize(version.tracks);
  const MemoryBudget& budget = registry_.devices().budget();
  if (waiting >= kMostWaiting || bytes > budget.limit() - budget.used()) return false;
  for (const auto& entry : models_) {
    for (const Pin& pin : entry.second.pins) {
      bytes += BytesIn(pin.run->version);
      buffers += std::ssize(pin.run->version.tracks);
    }
  }
  return bytes <= kMostBytes && buffers <= kMostBuffers;
}

bool Backlog::MakeRoom(const std::string& name, const std::shared_ptr<Model>& model, int64_t step,
                       int roundness) {
  const std::shared_ptr<const Version> version = model->shadow().version();
  std::list<Pin> dropped;
  uint64_t skipped = 0;
  {
    const MutexLock lock(mutex_);
    OfModel& own = models_[model];
    if (HasRoom(own, *version)) return true;
    const auto first = std::ranges::find(own.pins, false, &Pin::begun);
    const auto least = std::ranges::min_element(first, own.pins.end(), {}, &Pin::roundness);
    // Where several may wait, the newest is one of them.
    if (std::next(first) != own.pins.end() || least->roundness <= roundness) {
      dropped.splice(dropped.end(), own.pins, least);
    }
    skipped = ++own.skipped;
  }
  // The log has the first, second, fourth and so on.
  if (std::has_single_bit(skipped)) {
    Log(LogLevel::kWarning, "checkpoint_skipped",
        {{"model", name},
         {"step", dropped.empty() ? step : dropped.front().run->mark.last_step},
         {"so_far", skipped},
         {"reason", "the disk cannot keep up; raise --checkpoint-steps"}});
  }
  return !dropped.empty();
}

void Backlog::AfterPush(const std::string& name, const std::shared_ptr<Model>& model,
                        int64_t before) {
  const RunMark now = model->run().Mark();
  if (now.transient) return;
  const int roundness = Roundness(before, now.last_step);
  const auto is_on_target = [&](const OfModel* own) {
    return own != nullptr && own->target && own->target->step <= now.last_step;
  };
  if (roundness == 0) {
    const MutexLock lock(mutex_);
    if (!is_on_target(Find(model))) return;
  }
  Sweep();  // The thread that does it otherwise may be stuck on the disk.
  std::shared_ptr<const SavedRun> run;
  if (MakeRoom(name, model, now.last_step, roundness)) {
    if (absl::StatusOr<SavedRun> captured = model->pins().Capture(); captured.ok()) {
      run = std::make_shared<const SavedRun>(*std::move(captured));
    } else {
      Log(LogLevel::kWarning, "checkpoint_skipped",
          {{"model", name}, {"step", now.last_step}, {"reason", captured.status().message()}});
    }
  }
  {
    const MutexLock lock(mutex_);
    OfModel& own = models_[model];
    if (is_on_target(&own)) own.target.reset();
    if (run) own.pins.push_back({std::move(run), roundness});
  }
  registry_.RequestTending();
  registry_.NoteChange();
}

void Backlog::Aim(const Models& shards) {
  // A push is answered only after it has had the lock, so no shard can pass the target unseen.
  const MutexLock lock(mutex_);
  std::set<int64_t> steps = {
      std::min(FurthestStep(shards), std::numeric_limits<int64_t>::max() - 1) + 1};
  for (const auto& [name, shard] : shards) {
    if (const std::optional<Target>& target = models_[shard].target) steps.insert(target->step);
  }
  for (const auto& [name, shard] : shards) {
    std::optional<Target>& target = models_[shard].target;
    const auto next = steps.upper_bound(LastStep(*shard));
    if (!target) target = Target{next == steps.end() ? *steps.rbegin() : *next};
  }
}

void Backlog::SettleForPause(const Models& shards) {
  const int64_t step = FurthestStep(shards);
  Models stalled;
  {
    const MutexLock lock(mutex_);
    for (const auto& entry : shards) {
      const std::optional<Target>& target = models_[entry.second].target;
      if (target && target->step > step && target->age.Seconds() >= kPauseSeconds) {
        stalled.insert(entry);
      }
    }
  }
  if (stalled.empty()) return;
  // The targets stand meanwhile, so a job that goes on has lost nothing.
  std::map<std::string, std::shared_ptr<const SavedRun>> runs;
  for (const auto& [name, shard] : stalled) {
    if (LastStep(*shard) != step) continue;
    absl::StatusOr<SavedRun> captured = shard->pins().Capture();
    registry_.RequestTending();
    if (!captured.ok()) return;
    runs[name] = std::make_shared<const SavedRun>(*std::move(captured));
  }
  const MutexLock lock(mutex_);
  for (const auto& [name, shard] : stalled) {
    const int64_t now = LastStep(*shard);
    if (runs.contains(name) ? now != step : now >= step) return;
  }
  for (const auto& [name, shard] : stalled) {
    OfModel& own = models_[shard];
    if (const auto run = runs.find(name); run != runs.end()) {
      own.pins.push_back({run->second});
      own.target.reset();
    } else {
      own.target = Target{step};
    }
  }
}

std::optional<double> Backlog::SecondsAimed(const std::shared_ptr<Model>& model) const {
  const MutexLock lock(mutex_);
  const OfModel* own = Find(model);
  if (own == nullptr || !own->target) return std::nullopt;
  return own->target->age.Seconds();
}

bool Backlog::HasPins(const std::shared_ptr<Model>& model) const {
  const MutexLock lock(mutex_);
  const OfModel* own = Find(model);
  return own != nullptr && !own->pins.empty();
}

std::shared_ptr<const SavedRun> Backlog::Begin(const std::shared_ptr<Model>& model, int64_t step) {
  const MutexLock lock(mutex_);
  std::list<Pin>& pins = models_[model].pins;
  if (pins.empty() || pins.front().run->mark.last_step > step) return nullptr;
  pins.front().begun = true;
  return pins.front().run;
}

void Backlog::Finish(const std::shared_ptr<Model>& model) {
  std::list<Pin> done;
  const MutexLock lock(mutex_);
  std::list<Pin>& pins = models_[model].pins;
  if (!pins.empty()) done.splice(done.end(), pins, pins.begin());
}

void Backlog::Sweep() {
  // Both are destroyed after the lock is released.
  std::vector<std::shared_ptr<Model>> seen;
  std::list<Pin> dropped;
  const MutexLock lock(mutex_);
  for (auto at = models_.begin(); at != models_.end();) {
    OfModel& own = at->second;
    const std::shared_ptr<Model>& model = seen.emplace_back(at->first.lock());
    const std::optional<RunMark> now = model ? std::optional(model->run().Mark()) : std::nullopt;
    if (!now || !now->retired.ok() || now->transient) {
      dropped.splice(dropped.end(), own.pins);
      at = models_.erase(at);
    } else {
      const bool is_idle = own.pins.empty() && !own.target && own.skipped == 0;
      at = is_idle ? models_.erase(at) : std::next(at);
    }
  }
}

}  // namespace ema
