#include "server/rpc/connections.h"

#include <utility>

#include "common/commit_word.h"
#include "common/random_id.h"
#include "common/status.h"
#include "server/log.h"

namespace ema {
namespace {

// On the host a tracker needs a handful, and on a GPU up to one for each large tensor. The kernel
// allows a process some 65,000 mappings in all.
constexpr size_t kMaxRegions = 16384;

absl::Status CheckRegionSize(uint64_t size) {
  if (size >= CommitWord::kBytes) return absl::OkStatus();
  return InvalidError("a region takes 8 bytes or more, not ", size);
}

}  // namespace

absl::StatusOr<Region> Region::OfMemfd(const Fd& memfd, uint64_t size, bool writable) {
  EMA_RETURN_IF_ERROR(CheckRegionSize(size));
  EMA_RETURN_IF_ERROR(CheckSealedMemfd(memfd, size));
  absl::StatusOr<Mapping> mapping =
      Mapping::OfFile(memfd, static_cast<int64_t>(size),
                      writable ? Mapping::Access::kWrite : Mapping::Access::kRead);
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

std::shared_ptr<Connection> Connections::Open(Fd socket) {
  auto connection = std::make_shared<Connection>(RandomId(), std::move(socket));
  const MutexLock lock(mutex_);
  open_.emplace(connection->id(), connection);
  return connection;
}

void Connections::Close(uint64_t id) {
  std::shared_ptr<Connection> connection;  // Its regions are unmapped outside the lock.
  {
    const MutexLock lock(mutex_);
    if (const auto entry = open_.extract(id)) connection = entry.mapped();
  }
  for (const std::string& name : registry_.Disconnect(id)) {
    Log(LogLevel::kWarning, "trainer_lost", {{"model", name}});
  }
  DeleteSpent();
}

void Connections::DeleteSpent() {
  for (const std::string& name : registry_.DeleteSpent()) {
    Log(LogLevel::kInfo, "deleted", {{"model", name}, {"reason", "transient"}});
  }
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
