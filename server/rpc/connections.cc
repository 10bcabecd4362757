#include "server/rpc/connections.h"

#include <utility>

#include "common/commit_word.h"
#include "common/random_id.h"
#include "common/status.h"
#include "server/log.h"

namespace ema {
namespace {

// A tracker needs a handful. The kernel allows a process some 65,000 mappings in all.
constexpr size_t kMaxRegions = 1024;

}  // namespace

absl::StatusOr<std::shared_ptr<const Region>> Connection::AddRegion(uint64_t region_id,
                                                                    const Fd& memfd, uint64_t size,
                                                                    bool writable) {
  if (size < CommitWord::kBytes) return InvalidError("a region takes 8 bytes or more, not ", size);
  EMA_RETURN_IF_ERROR(CheckSealedMemfd(memfd, size));
  absl::StatusOr<Mapping> mapping =
      Mapping::OfFile(memfd, static_cast<int64_t>(size),
                      writable ? Mapping::Access::kWrite : Mapping::Access::kRead);
  if (!mapping.ok()) return InvalidError(mapping.status().message());
  auto region = std::make_shared<const Region>(Region{*std::move(mapping), writable});
  const MutexLock lock(mutex_);
  if (regions_.size() >= kMaxRegions) {
    return absl::ResourceExhaustedError(
        absl::StrCat("a connection holds at most ", kMaxRegions, " regions"));
  }
  if (!regions_.emplace(region_id, region).second) {
    return absl::AlreadyExistsError(absl::StrCat("region ", region_id, " was offered before"));
  }
  return region;
}

void Connection::RemoveRegion(uint64_t region_id) {
  std::shared_ptr<const Region> region;  // Unmapped outside the lock.
  const MutexLock lock(mutex_);
  if (const auto entry = regions_.extract(region_id)) region = entry.mapped();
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
