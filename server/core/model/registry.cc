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
#include "server/log/log.h"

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

absl::Status CheckMayReplace(const Registration& registration, Model& earlier) {
  EMA_RETURN_IF_ERROR(earlier.run().CheckReplaceableBy(registration));
  if (!registration.imported()) return absl::OkStatus();
  return CheckImportFits(registration, earlier.pins().Describe().registration);
}

}  // namespace

Registry::Registry(Devices& devices, const Limits& limits)
    : devices_(devices),
      limits_(limits),
      tending_(kTendingInterval, [this](bool requested) { return Tend(requested); }) {}

absl::Status Registry::CheckCount(const Registration& registration) const {
  {
    const MutexLock lock(mutex_);
    EMA_RETURN_IF_ERROR(CheckRoomForName(registration));
    if (registration.recovery || ResidentLocked().contains(registration.name))
      return absl::OkStatus();
  }
  return devices_.budget().WithRoom([] { return CheckNextDescriptor(kModelFileParts); });
}

absl::Status Registry::CheckRoomForName(const Registration& registration) const {
  // A run that is recovered was admitted once, and to refuse it would lose its average.
  if (registration.recovery) return absl::OkStatus();
  const Models resident = ResidentLocked();
  if (std::ssize(resident) < limits_.models.value || resident.contains(registration.name)) {
    return absl::OkStatus();
  }
  return absl::ResourceExhaustedError(
      absl::StrCat("the daemon has ", resident.size(), " models", limits_.models.Text()));
}

Models Registry::ResidentLocked() const {
  Models resident;
  for (const auto& entry : models_) {
    if (!entry.second->is_shelved()) resident.insert(resident.end(), entry);
  }
  return resident;
}

Models Registry::Resident() const {
  const MutexLock lock(mutex_);
  return ResidentLocked();
}

Models Registry::FamilyLocked(const std::string& name) const {
  Models family;
  if (const auto found = models_.find(name); found != models_.end()) family.insert(*found);
  const std::string prefix = name + "[";
  for (auto at = models_.lower_bound(prefix); at != models_.end() && at->first.starts_with(prefix);
       ++at) {
    if (ShardName::Parse(at->first).model == name) family.insert(*at);
  }
  return family;
}

Models Registry::Family(const std::string& name) const {
  const MutexLock lock(mutex_);
  return FamilyLocked(name);
}

Models Registry::Rivals(const std::string& name) const {
  const ShardName own = ShardName::Parse(name);
  Models rivals = FamilyLocked(own.model);
  std::erase_if(rivals,
                [&](const auto& one) { return ShardName::Parse(one.first).count == own.count; });
  return rivals;
}

absl::Status Registry::CheckNameIsFree(const Registration& registration) const {
  if (registration.if_exists == IfExists::kReplaceEnded && !registration.recovery &&
      returning_.contains(registration.name)) {
    return NameInUse();
  }
  for (const auto& [name, rival] : Rivals(registration.name)) {
    if (registration.if_exists == IfExists::kResume && !registration.saved) {
      return MismatchError("the daemon has it as ", Quoted(name),
                           ", of another number of ranks; load a saved state instead of resuming, "
                           "or pass if_exists=\"replace_ended\" to start again");
    }
    EMA_RETURN_IF_ERROR(CheckMayReplace(registration, *rival));
  }
  const auto found = models_.find(registration.name);
  if (found != models_.end()) EMA_RETURN_IF_ERROR(CheckMayReplace(registration, *found->second));
  return CheckRoomForName(registration);
}

absl::StatusOr<Placement> Registry::Place(const Registration& registration) const {
  absl::StatusOr<Placement> placement = Placement::On(
      devices_, registration.imported() ? "cpu" : registration.device, registration.in_place);
  if (placement.ok()) return placement;
  return NoShadowDevice(registration.device, "the daemon", placement.status(),
                        registration.manifest, registration.shadow, registration.tracks.size());
}

absl::StatusOr<std::shared_ptr<Model>> Registry::Successor(Model& imported,
                                                           const Registration& trainer) {
  EMA_ASSIGN_OR_RETURN(const Placement placement, Place(trainer));
  EMA_ASSIGN_OR_RETURN(const SavedRun file, imported.pins().Capture());
  Registration own = trainer;
  own.tracks = file.registration.tracks;
  own.saved = {file.registration.saved->step, file.registration.saved->samples};
  if (const absl::Status same = CheckSameTracks(trainer.tracks, own.tracks); !same.ok()) {
    return MismatchError(same.message(), "; an import holds one track, which --track names");
  }
  absl::StatusOr<Version> fitted = FitToTrainer(placement, file.version, trainer);
  EMA_RETURN_IF_ERROR(WithContext(fitted.status(), "cannot go on from the file that was imported"));
  return Build(placement, own, *std::move(fitted));
}

std::shared_ptr<Model> Registry::Build(const Placement& placement, const Registration& registration,
                                       Version first) {
  return std::make_shared<Model>(placement, registration, std::move(first), order_,
                                 [this] { NoteChange(); });
}

bool Registry::Exchange(const std::string& name, const std::shared_ptr<Model>& model,
                        std::shared_ptr<Model> next, absl::FunctionRef<bool()> may) {
  {
    const MutexLock lock(mutex_);
    const auto found = models_.find(name);
    if (found == models_.end() || found->second != model || !may()) return false;
    found->second = std::move(next);
    if (!found->second) models_.erase(found);
  }
  NoteChange();
  RequestTending();
  return true;
}

Claim Registry::ExpectReturn(const std::string& name) {
  const MutexLock lock(mutex_);
  return {this, [this, entry = returning_.insert(name)](const void* /*same*/) {
            const MutexLock again(mutex_);
            returning_.erase(entry);
          }};
}

absl::StatusOr<Registered> Registry::Resume(const Registration& registration) {
  while (true) {
    EMA_ASSIGN_OR_RETURN(const std::shared_ptr<Model> earlier, Find(registration.name));
    if (!earlier->run().Mark().imported) {
      if (!registration.in_place) EMA_RETURN_IF_ERROR(earlier->shadow().CheckRoomForSpares());
      return earlier->run().Resume(registration);
    }
    EMA_ASSIGN_OR_RETURN(const auto successor, Successor(*earlier, registration));
    EMA_ASSIGN_OR_RETURN(Registered resumed, successor->run().Resume(registration));
    if (Exchange(registration.name, earlier, successor)) return resumed;
  }
}

absl::StatusOr<std::variant<Registered, Placement>> Registry::Admit(
    const Registration& registration) {
  EMA_RETURN_IF_ERROR(ValidateRegistration(registration));
  if (registration.recovery) order_.Observe(registration.recovery->since);
  if (registration.recovery && !registration.saved) {
    EMA_ASSIGN_OR_RETURN(const std::shared_ptr<Model> model, Find(registration.name));
    return model->run().Resume(registration);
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
    const bool there = earlier.ok() && (*earlier)->shadow().placement().gpu == gpu;
    const int64_t reusable = there ? (*earlier)->shadow().version()->pool->usage().bytes : 0;
    EMA_RETURN_IF_ERROR(gpu->CheckRoom(std::ssize(registration.tracks) * track_bytes, reusable));
  }
  return placement;
}

absl::StatusOr<std::optional<Version>> Registry::Inherit(const Registration& registration,
                                                         const Device& device,
                                                         int64_t track_bytes) {
  std::shared_ptr<Model> earlier;
  {
    const MutexLock lock(mutex_);
    EMA_RETURN_IF_ERROR(CheckNameIsFree(registration));
    const auto found = models_.find(registration.name);
    if (found == models_.end()) return std::nullopt;
    earlier = found->second;
  }
  if (&earlier->shadow().placement().device() != &device) return std::nullopt;
  return earlier->shadow().HandOver(registration.tracks.size(), track_bytes,
                                    [&] { earlier->run().Retire(Replaced()); });
}

absl::StatusOr<Registered> Registry::Install(const Registration& registration,
                                             const Placement& placement, Version first) {
  if (placement.gpu != nullptr) {
    EMA_ASSIGN_OR_RETURN(const auto recycled,
                         Inherit(registration, *placement.gpu, first.layout->track_bytes));
    EMA_ASSIGN_OR_RETURN(first, placement.MoveIn(first, registration.tracks.size(), recycled));
  }
  std::vector<std::string> warnings;
  if (registration.imported()) warnings = WarningsAbout(first);
  Registered registered;
  Models replaced;
  {
    const MutexLock lock(mutex_);
    EMA_RETURN_IF_ERROR(CheckNameIsFree(registration));  // It may have been taken meanwhile.
    // Under the lock, so that of two that replace a model at once, the later has the higher number.
    const std::shared_ptr<Model> model = Build(placement, registration, std::move(first));
    registered = model->run().Welcome();
    replaced = Rivals(registration.name);
    for (const auto& rival : replaced) models_.erase(rival.first);
    replaced.insert(models_.extract(registration.name));
    models_[registration.name] = model;
  }
  Retire(replaced, Replaced());
  registered.warnings.insert(registered.warnings.end(), warnings.begin(), warnings.end());
  return registered;
}

void Registry::Retire(const Models& gone, const absl::Status& reason) {
  for (const auto& entry : gone) entry.second->run().Retire(reason);
  {
    const MutexLock lock(mutex_);
    departures_ += gone.size();
  }
  NoteChange();
  if (!gone.empty()) RequestTending();
}

absl::StatusOr<std::shared_ptr<Model>> Registry::Find(const std::string& name) const {
  const MutexLock lock(mutex_);
  const auto found = models_.find(name);
  if (found == models_.end()) return NoSuchModel();
  return found->second;
}

Models Registry::All() const {
  const MutexLock lock(mutex_);
  return models_;
}

absl::Status Registry::Delete(const std::string& name) {
  Models gone;
  {
    const MutexLock lock(mutex_);
    if (!gone.insert(models_.extract(name)).inserted) return NoSuchModel();
  }
  Retire(gone, Deleted());
  return absl::OkStatus();
}

bool Registry::DeleteIfOver(const std::string& name, const std::string& run_id) {
  const absl::StatusOr<std::shared_ptr<Model>> model = Find(name);
  if (!model.ok() || (*model)->run().Mark().identity.run_id != run_id) return false;
  return Exchange(name, *model, nullptr, [&] { return (*model)->run().RetireIfOver(Deleted()); });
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

void Registry::Disconnect(uint64_t connection_id) {
  Models models;
  {
    const MutexLock lock(mutex_);
    holds_.erase(connection_id);
    if (!frozen_) models = ResidentLocked();
  }
  for (const auto& [name, model] : std::exchange(models, {})) {
    if (!model->run().Disconnect(connection_id)) continue;
    Log(LogLevel::kWarning, "trainer_lost", {{"model", name}});
    RequestTending();
  }
  DeleteSpent();
}

void Registry::FreezeRuns() {
  {
    const MutexLock lock(mutex_);
    frozen_ = true;
  }
  NoteChange();
}

void Registry::DeleteSpent() {
  Models spent;
  {
    const MutexLock lock(mutex_);
    for (const auto& entry : models_) {
      const auto holds_it = [&](const auto& held) { return held.second.contains(entry.first); };
      Run& run = entry.second->run();
      if (!entry.second->is_shelved() && run.Mark().transient &&
          std::ranges::none_of(holds_, holds_it) && run.RetireIfOver(Deleted())) {
        spent.insert(entry);
      }
    }
    for (const auto& entry : spent) models_.erase(entry.first);
  }
  if (!spent.empty()) Retire(spent, Deleted());
  for (const auto& entry : spent) {
    Log(LogLevel::kInfo, "deleted", {{"model", entry.first}, {"reason", "transient"}});
  }
}

uint64_t Registry::changes() const {
  const MutexLock lock(mutex_);
  return changes_;
}

uint64_t Registry::departures() const {
  const MutexLock lock(mutex_);
  return departures_;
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

bool Registry::Tend(bool requested) {
  // The work behind a request may outlast it, so each is followed by a whole interval.
  if (requested) {
    if (trims_due_ == 0) since_trim_ = Stopwatch();
    trims_due_ = std::min(trims_due_ + 1, 2);
  }
  if (trims_due_ > 0 && since_trim_.Seconds() >= kTrimSeconds) {
    malloc_trim(0);
    --trims_due_;
    since_trim_ = Stopwatch();
  }
  bool again = trims_due_ > 0;
  for (const auto& [name, model] : Resident()) {
    // Not the version, whose buffers would stay out of the pool meanwhile.
    const std::shared_ptr<BufferPool> pool = model->shadow().version()->pool;
    again |= pool->Tend();
  }
  return again;
}

}  // namespace ema
