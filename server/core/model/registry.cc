#include "server/core/model/registry.h"

#include <malloc.h>

#include <algorithm>
#include <utility>

#include "common/base/status.h"
#include "common/cuda/shadow_device.h"
#include "common/os/process_limits.h"
#include "common/tensor/shards.h"
#include "server/compute/headroom.h"
#include "server/core/intake/imported.h"

namespace ema {
namespace {

// The kernel does not announce that a reader has let go, so buffers that are out are looked at
// this often. With none out, the thread sleeps.
constexpr std::chrono::milliseconds kTendingInterval(500);
// The heap keeps what manifests and messages took, in pieces that free() does not give back. It is
// trimmed no more often than this, since a stream then faults its messages' buffers in again.
constexpr double kTrimSeconds = 2;
// Far more than the models that one process reads.
constexpr size_t kMaxHolds = 4096;

absl::Status NoSuchModel() { return absl::NotFoundError("no model of this name is registered"); }
absl::Status Deleted() { return absl::NotFoundError("it was deleted"); }
absl::Status Replaced() { return absl::PermissionDeniedError("another trainer has replaced it"); }

// A run on the host gives up its spare buffers when it ends, and needs them again to go on.
absl::Status CheckRoomForSpares(const Model& model, MemoryBudget& budget) {
  const ModelStats stats = model.Stats();
  const std::shared_ptr<BufferPool> pool = model.version()->pool;
  const auto lacking = [&] {
    const BufferPool::Usage usage = pool->usage();
    return 2 * std::ssize(stats.tracks) * stats.tracks.front().bytes -
           (usage.bytes - usage.reader_bytes);
  };
  if (stats.device != "cpu" || lacking() <= 0) return absl::OkStatus();
  pool->FreeIdle();  // Or Reserve could make room by freeing spares that were counted on.
  return budget.Reserve(lacking()).status();
}

absl::Status CheckMayReplace(const Registration& registration, const Model& earlier) {
  if (registration.imported()) return earlier.CheckReplaceableBy(registration);
  if (registration.recovery) return earlier.CheckNotTakenFrom(*registration.recovery);
  if (registration.if_exists == IfExists::kReplace) return absl::OkStatus();
  const std::optional<SavedProgress>& saved = registration.saved;
  if (earlier.IsRunByOther(saved ? saved->tracker_id : 0)) {
    if (saved && registration.if_exists == IfExists::kResume) return absl::OkStatus();
    return absl::AlreadyExistsError(
        "another trainer is running it; choose another name, or pass if_exists=\"replace\"");
  }
  if (saved) return absl::OkStatus();
  return absl::AlreadyExistsError(absl::StrCat(
      "it holds the average of an earlier run, at step ", earlier.Stats().step,
      "; pass if_exists=\"resume\" to go on with it or if_exists=\"replace\" to start again, or "
      "call load_state_dict before the first push"));
}

}  // namespace

Registry::Registry(Devices& devices, const Limits& limits)
    : devices_(devices), limits_(limits), tending_thread_([this] { TendBuffers(); }) {}

Registry::~Registry() {
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
  }
  tending_requested_.NotifyAll();
  tending_thread_.join();
}

absl::Status Registry::CheckCount(const Registration& registration) const {
  {
    const MutexLock lock(mutex_);
    EMA_RETURN_IF_ERROR(CheckRoomForName(registration));
    if (registration.recovery || models_.contains(registration.name)) return absl::OkStatus();
  }
  return devices_.budget().WithRoom([] { return CheckNextDescriptor(kModelFileParts); });
}

absl::Status Registry::CheckRoomForName(const Registration& registration) const {
  // A run that is recovered was admitted once, and to refuse it would lose its average.
  if (std::ssize(models_) < limits_.models.value || models_.contains(registration.name) ||
      registration.recovery) {
    return absl::OkStatus();
  }
  return absl::ResourceExhaustedError(
      absl::StrCat("the daemon has ", models_.size(), " models", limits_.models.Text()));
}

std::map<std::string, std::shared_ptr<Model>> Registry::FamilyLocked(
    const std::string& name) const {
  std::map<std::string, std::shared_ptr<Model>> family;
  if (const auto found = models_.find(name); found != models_.end()) family.insert(*found);
  const std::string prefix = name + "[";
  for (auto at = models_.lower_bound(prefix); at != models_.end() && at->first.starts_with(prefix);
       ++at) {
    if (ShardName::Parse(at->first).model == name) family.insert(*at);
  }
  return family;
}

std::map<std::string, std::shared_ptr<Model>> Registry::Family(const std::string& name) const {
  const MutexLock lock(mutex_);
  return FamilyLocked(name);
}

std::map<std::string, std::shared_ptr<Model>> Registry::Rivals(const std::string& name) const {
  const ShardName own = ShardName::Parse(name);
  std::map<std::string, std::shared_ptr<Model>> rivals = FamilyLocked(own.model);
  std::erase_if(rivals,
                [&](const auto& one) { return ShardName::Parse(one.first).count == own.count; });
  return rivals;
}

absl::Status Registry::CheckNameIsFree(const Registration& registration) const {
  for (const auto& [name, rival] : Rivals(registration.name)) {
    if (registration.if_exists == IfExists::kResume && !registration.saved) {
      return MismatchError("the daemon has it as ", Quoted(name),
                           ", of another number of ranks; load a saved state instead of resuming, "
                           "or pass if_exists=\"replace\" to start again");
    }
    EMA_RETURN_IF_ERROR(CheckMayReplace(registration, *rival));
  }
  const auto found = models_.find(registration.name);
  if (found == models_.end()) return CheckRoomForName(registration);
  return CheckMayReplace(registration, *found->second);
}

absl::StatusOr<Placement> Registry::Place(const Registration& registration) const {
  absl::StatusOr<Placement> placement =
      devices_.Find(registration.imported() ? "cpu" : registration.device);
  if (placement.ok()) return placement;
  return NoShadowDevice(registration.device, "the daemon", placement.status(),
                        registration.manifest, registration.shadow, registration.tracks.size());
}

absl::StatusOr<Registered> Registry::Resume(const Registration& registration) {
  while (true) {
    EMA_ASSIGN_OR_RETURN(const std::shared_ptr<Model> earlier, Find(registration.name));
    if (!earlier->imported()) {
      EMA_RETURN_IF_ERROR(CheckRoomForSpares(*earlier, devices_.budget()));
      return earlier->Resume(registration);
    }
    EMA_ASSIGN_OR_RETURN(const Placement placement, Place(registration));
    EMA_ASSIGN_OR_RETURN(const auto successor, earlier->Successor(placement, registration));
    EMA_ASSIGN_OR_RETURN(Registered resumed, successor->Resume(registration));
    {
      const MutexLock lock(mutex_);
      const auto found = models_.find(registration.name);
      if (found == models_.end() || found->second != earlier) continue;  // It went meanwhile.
      found->second = successor;
    }
    NoteChange();
    return resumed;
  }
}

absl::StatusOr<std::variant<Registered, Placement>> Registry::Admit(
    const Registration& registration) {
  EMA_RETURN_IF_ERROR(ValidateRegistration(registration));
  if (registration.recovery) order_.Observe(registration.recovery->since);
  if (registration.recovery && !registration.saved) {
    EMA_ASSIGN_OR_RETURN(const std::shared_ptr<Model> model, Find(registration.name));
    EMA_ASSIGN_OR_RETURN(Registered rejoined, model->Rejoin(registration));
    return rejoined;
  }
  if (registration.if_exists == IfExists::kResume && !registration.saved) {
    absl::StatusOr<Registered> resumed = Resume(registration);
    if (resumed.ok()) return *std::move(resumed);
    if (!absl::IsNotFound(resumed.status())) return resumed.status();
  }
  EMA_ASSIGN_OR_RETURN(const Placement placement, Place(registration));
  {
    const MutexLock lock(mutex_);
    EMA_RETURN_IF_ERROR(CheckNameIsFree(registration));
  }
  if (const GpuDevice* gpu = placement.gpu) {
    const absl::StatusOr<std::shared_ptr<Model>> earlier = Find(registration.name);
    const int64_t track_bytes = Layout(registration.manifest, registration.shadow).track_bytes;
    EMA_RETURN_IF_ERROR(gpu->CheckRoom(std::ssize(registration.tracks) * track_bytes,
                                       earlier.ok() ? (*earlier)->BytesOn(*gpu) : 0));
  }
  return placement;
}

absl::StatusOr<Version> Registry::MoveToGpu(const Registration& registration, GpuDevice& gpu,
                                            const Version& first) {
  std::shared_ptr<Model> earlier;
  {
    const MutexLock lock(mutex_);
    EMA_RETURN_IF_ERROR(CheckNameIsFree(registration));
    if (const auto found = models_.find(registration.name); found != models_.end()) {
      earlier = found->second;
    }
  }
  const size_t tracks = registration.tracks.size();
  return CopyToGpu(gpu, first, tracks,
                   earlier ? earlier->HandOver(gpu, first.layout->track_bytes, tracks, Replaced())
                           : std::nullopt);
}

absl::StatusOr<Registered> Registry::Install(const Registration& registration,
                                             const Placement& placement, Version first) {
  if (placement.gpu != nullptr) {
    EMA_ASSIGN_OR_RETURN(first, MoveToGpu(registration, *placement.gpu, first));
  }
  std::vector<std::string> warnings;
  if (registration.imported()) warnings = WarningsAbout(first);
  Registered registered;
  std::shared_ptr<Model> model;
  std::map<std::string, std::shared_ptr<Model>> rivals;
  {
    const MutexLock lock(mutex_);
    EMA_RETURN_IF_ERROR(CheckNameIsFree(registration));  // It may have been taken meanwhile.
    // Under the lock, so that of two that replace a model at once, the later has the higher number.
    model = std::make_shared<Model>(placement, registration, std::move(first), order_,
                                    [this] { NoteChange(); });
    registered = model->Welcome(false);
    rivals = Rivals(registration.name);
    for (const auto& rival : rivals) models_.erase(rival.first);
    model.swap(models_[registration.name]);
  }
  if (model) model->Retire(Replaced());
  for (const auto& rival : rivals) rival.second->Retire(Replaced());
  NoteChange();
  if (model || !rivals.empty()) RequestTending();
  registered.warnings.insert(registered.warnings.end(), warnings.begin(), warnings.end());
  return registered;
}

absl::StatusOr<std::shared_ptr<Model>> Registry::Find(const std::string& name) const {
  const MutexLock lock(mutex_);
  const auto found = models_.find(name);
  if (found == models_.end()) return NoSuchModel();
  return found->second;
}

std::map<std::string, std::shared_ptr<Model>> Registry::All() const {
  const MutexLock lock(mutex_);
  return models_;
}

absl::Status Registry::Delete(const std::string& name) {
  std::shared_ptr<Model> model;  // Its memory is freed outside the lock.
  {
    const MutexLock lock(mutex_);
    const auto entry = models_.extract(name);
    if (entry.empty()) return NoSuchModel();
    model = entry.mapped();
  }
  model->Retire(Deleted());
  NoteChange();
  RequestTending();
  return absl::OkStatus();
}

absl::Status Registry::Hold(const std::string& name, uint64_t connection_id) {
  EMA_RETURN_IF_ERROR(ValidateName("model", name));
  const MutexLock lock(mutex_);
  std::set<std::string>& names = holds_[connection_id];
  if (names.size() >= kMaxHolds && !names.contains(name)) {
    return absl::ResourceExhaustedError(
        absl::StrCat("a connection holds at most ", kMaxHolds, " names"));
  }
  names.insert(name);
  return absl::OkStatus();
}

std::vector<std::string> Registry::Disconnect(uint64_t connection_id) {
  {
    const MutexLock lock(mutex_);
    holds_.erase(connection_id);
    if (frozen_) return {};
  }
  std::vector<std::string> crashed;
  for (const auto& [name, model] : All()) {
    if (model->Disconnect(connection_id)) crashed.push_back(name);
  }
  if (!crashed.empty()) RequestTending();
  return crashed;
}

void Registry::FreezeRuns() {
  {
    const MutexLock lock(mutex_);
    frozen_ = true;
  }
  NoteChange();
}

std::vector<std::string> Registry::DeleteSpent() {
  std::vector<std::string> names;
  std::vector<std::shared_ptr<Model>> spent;  // Their memory is freed outside the lock.
  {
    const MutexLock lock(mutex_);
    for (const auto& entry : models_) {
      const auto holds_it = [&](const auto& held) { return held.second.contains(entry.first); };
      if (std::none_of(holds_.begin(), holds_.end(), holds_it) &&
          entry.second->RetireIfSpent(Deleted())) {
        names.push_back(entry.first);
        spent.push_back(entry.second);
      }
    }
    for (const std::string& name : names) models_.erase(name);
  }
  if (names.empty()) return names;
  NoteChange();
  RequestTending();
  return names;
}

uint64_t Registry::changes() const {
  const MutexLock lock(mutex_);
  return changes_;
}

void Registry::WaitForChange(uint64_t seen, std::chrono::milliseconds time) const {
  const MutexLock lock(mutex_);
  if (changes_ == seen) changed_.WaitFor(mutex_, time);
}

void Registry::NoteChange() {
  {
    const MutexLock lock(mutex_);
    ++changes_;
  }
  changed_.NotifyAll();
}

void Registry::RequestTending() {
  {
    const MutexLock lock(mutex_);
    tend_ = true;
  }
  tending_requested_.NotifyAll();
}

void Registry::TendBuffers() {
  bool again = false;
  Stopwatch interval;
  int trims_due = 0;
  while (true) {
    {
      const MutexLock lock(mutex_);
      if (again && !tend_ && !stopping_) tending_requested_.WaitFor(mutex_, kTendingInterval);
      while (!again && !tend_ && !stopping_) tending_requested_.Wait(mutex_);
      if (stopping_) return;
      // The work behind a request may outlast it, so each is followed by a whole interval.
      if (std::exchange(tend_, false)) {
        if (trims_due == 0) interval = Stopwatch();
        trims_due = std::min(trims_due + 1, 2);
      }
    }
    if (trims_due > 0 && interval.Seconds() >= kTrimSeconds) {
      malloc_trim(0);
      --trims_due;
      interval = Stopwatch();
    }
    again = trims_due > 0;
    for (const auto& [name, model] : All()) again |= model->Tend();
  }
}

}  // namespace ema
