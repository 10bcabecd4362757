#include "server/rpc/connections/connections.h"

#include <sys/socket.h>

#include <algorithm>
#include <utility>

#include "common/base/random_id.h"
#include "common/base/status.h"
#include "common/os/process_limits.h"
#include "server/compute/headroom.h"
#include "server/core/intake/borrow.h"
#include "server/log/log.h"

namespace ema {
namespace {

// On the host a tracker needs a handful, and on a GPU up to one for each large tensor. The kernel
// allows a process some 65,000 mappings in all.
constexpr size_t kMaxRegions = 16384;
// Beyond the limit on readers, so that trainers that come together do not push each other out.
constexpr int64_t kSpareStrangers = 64;

absl::Status CheckRegionSize(uint64_t size) {
  if (size >= Borrow::kWordBytes) return absl::OkStatus();
  return InvalidError("a region takes 8 bytes or more, not ", size);
}

}  // namespace

absl::StatusOr<Region> Region::OfMemfd(const Fd& memfd, uint64_t size, bool writable) {
  EMA_RETURN_IF_ERROR(CheckRegionSize(size));
  EMA_RETURN_IF_ERROR(CheckSealedMemfd(memfd, size));
  absl::StatusOr<Mapping> mapping =
      Mapping::OfFile(memfd, static_cast<int64_t>(size),
                      writable ? Mapping::Access::kWrite : Mapping::Access::kRead);
  if (absl::IsResourceExhausted(mapping.status())) return mapping.status();
  if (!mapping.ok()) return InvalidError(mapping.status().message());
  const auto owner = std::make_shared<const Mapping>(*std::move(mapping));
  return Region{{owner, owner->data()}, size, writable};
}

absl::StatusOr<Region> Region::OfGpu(GpuDevice& reader, const std::string& ipc_handle,
                                     uint64_t size) {
  EMA_RETURN_IF_ERROR(CheckRegionSize(size));
  cuda::IpcHandle handle;
  if (ipc_handle.size() != handle.size()) {
    return InvalidError("an IPC handle has ", handle.size(), " bytes, not ", ipc_handle.size());
  }
  ipc_handle.copy(handle.data(), handle.size());
  EMA_ASSIGN_OR_RETURN(cuda::Memory memory, reader.Import(handle, size));
  return Region{std::move(memory), size, false, &reader};
}

absl::Status Connection::AddRegion(uint64_t region_id, Region region) {
  const auto shared = std::make_shared<const Region>(std::move(region));
  const MutexLock lock(mutex_);
  if (regions_.size() >= kMaxRegions) {
    return absl::ResourceExhaustedError(
        absl::StrCat("a connection holds at most ", kMaxRegions, " regions"));
  }
  if (regions_.emplace(region_id, shared).second) return absl::OkStatus();
  return absl::AlreadyExistsError(absl::StrCat("region ", region_id, " was offered before"));
}

bool Connection::RemoveRegion(uint64_t region_id, bool only_if_unused) {
  std::shared_ptr<const Region> region;  // Unmapped outside the lock.
  const MutexLock lock(mutex_);
  const auto found = regions_.find(region_id);
  if (found == regions_.end()) return true;
  const bool unused = found->second.use_count() == 1;
  if (unused || !only_if_unused) region = std::move(regions_.extract(found).mapped());
  return unused;
}

absl::StatusOr<std::shared_ptr<const Region>> Connection::FindRegion(uint64_t region_id) const {
  const MutexLock lock(mutex_);
  const auto found = regions_.find(region_id);
  if (found == regions_.end()) return InvalidError("region ", region_id, " has not been offered");
  return found->second;
}

Connections::Connections(Registry& registry, Access access)
    : registry_(registry),
      access_(std::move(access)),
      readers_(registry.limits().connections.value),
      snapshots_(registry.limits().snapshots.value) {}

std::shared_ptr<Connection> Connections::Open(Fd socket, std::function<void()> hang_up) {
  if (!hang_up) hang_up = [fd = socket.get()] { shutdown(fd, SHUT_RDWR); };
  auto connection = std::make_shared<Connection>(RandomId(), std::move(socket));
  if (!access_.needs_token()) connection->set_right(Right::kFull);
  {
    const MutexLock lock(mutex_);
    open_.emplace(connection->id(), connection);
    strangers_.push_back({connection->id(), std::move(hang_up)});
    if (std::ssize(strangers_) - kSpareStrangers <= readers_.limit()) return connection;
    strangers_.front().hang_up();
    strangers_.pop_front();
  }
  Log(LogLevel::kWarning, "connection_dropped",
      {{"reason",
        "it was the oldest of too many that do nothing" + registry_.limits().connections.Text()}});
  return connection;
}

void Connections::ForgetStranger(uint64_t id) {
  std::erase_if(strangers_, [id](const Stranger& one) { return one.id == id; });
}

void Connections::AdmitTrainer(uint64_t id) {
  const MutexLock lock(mutex_);
  ForgetStranger(id);
  reading_.erase(id);
}

absl::Status Connections::CheckRoomForReader() {
  return WithContext(devices().budget().WithRoom([&] {
    EMA_RETURN_IF_ERROR(CheckNextDescriptor(kReaderFileParts));
    const int64_t bytes = kReaderSpareBytes + readers_.used() * kBytesPerReader;
    return CheckAddressSpace(bytes, bytes);
  }),
                     "there is no room for a reader");
}

absl::Status Connections::AdmitReader(uint64_t id) {
  const absl::Status room = CheckRoomForReader();  // It may free memory, so not under the lock.
  const MutexLock lock(mutex_);
  const auto is_it = [id](const Stranger& one) { return one.id == id; };
  if (std::none_of(strangers_.begin(), strangers_.end(), is_it)) return absl::OkStatus();
  EMA_RETURN_IF_ERROR(room);
  EMA_ASSIGN_OR_RETURN(reading_[id], CountReader());
  ForgetStranger(id);
  return absl::OkStatus();
}

absl::StatusOr<Claim> Connections::AdmitStream() {
  const MutexLock one_at_a_time(probing_);
  EMA_RETURN_IF_ERROR(CheckRoomForReader());
  EMA_RETURN_IF_ERROR(
      WithContext(PrepareThreads(kReaderSpareThreads), "there is no room for a reader"));
  return CountReader();
}

absl::StatusOr<Claim> Connections::CountReader() {
  if (Claim claim = readers_.TryTake(1)) return claim;
  return absl::ResourceExhaustedError("readers have too many connections open" +
                                      registry_.limits().connections.Text());
}

absl::StatusOr<Claim> Connections::AdmitSnapshot() {
  devices().budget().Sweep();  // Also so that a quick reader's old copies do not pile up.
  EMA_RETURN_IF_ERROR(CheckRoomForReader());
  if (Claim claim = snapshots_.TryTake(1)) return claim;
  return absl::ResourceExhaustedError("readers hold too many snapshots" +
                                      registry_.limits().snapshots.Text());
}

uint64_t Connections::AddReservation(const std::shared_ptr<Reservation>& reservation) {
  const MutexLock lock(mutex_);
  std::erase_if(reservations_, [](const auto& entry) { return entry.second.expired(); });
  return reservations_.emplace(RandomId(), reservation).first->first;
}

absl::StatusOr<std::shared_ptr<Reservation>> Connections::FindReservation(uint64_t id) const {
  const MutexLock lock(mutex_);
  const auto found = reservations_.find(id);
  std::shared_ptr<Reservation> live = found == reservations_.end() ? nullptr : found->second.lock();
  if (live) return live;
  return absl::UnavailableError(
      "the step that was reserved is gone, with its connection or its daemon; take a new snapshot");
}

absl::Status Connections::Hold(uint64_t id, const std::string& name) {
  EMA_RETURN_IF_ERROR(AdmitReader(id));
  return registry_.Hold(name, id);
}

void Connections::Close(uint64_t id) {
  std::shared_ptr<Connection> connection;  // Its regions are unmapped outside the lock.
  {
    const MutexLock lock(mutex_);
    if (const auto entry = open_.extract(id)) connection = entry.mapped();
    ForgetStranger(id);
    reading_.erase(id);
  }
  registry_.Disconnect(id);
}

bool Connections::IsOpen(uint64_t id) const {
  const MutexLock lock(mutex_);
  return open_.contains(id);
}

bool Connections::empty() const {
  const MutexLock lock(mutex_);
  return open_.empty();
}

absl::StatusOr<std::shared_ptr<Connection>> Connections::FindLocal(uint64_t id) const {
  const MutexLock lock(mutex_);
  const auto found = open_.find(id);
  if (found != open_.end() && found->second->socket().valid()) return found->second;
  return InvalidError("connection ", id, " is not open on the fd socket; shared memory needs one, ",
                      "and is refused over TCP");
}

}  // namespace ema
