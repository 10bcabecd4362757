// The clients that are attached, and the memory that they have offered.

#ifndef EMA_SERVER_RPC_CONNECTIONS_H_
#define EMA_SERVER_RPC_CONNECTIONS_H_

#include <cstdint>
#include <map>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "common/memfd.h"
#include "common/mutex.h"
#include "server/core/registry.h"

namespace ema {

// A client's memory, mapped here. A push that reads it shares in its ownership.
struct Region {
  static absl::StatusOr<Region> OfMemfd(const Fd& memfd, uint64_t size, bool writable);
  static absl::StatusOr<Region> OfGpu(GpuDevice& reader, const std::string& ipc_handle,
                                      uint64_t size);

  std::shared_ptr<std::byte> memory;
  uint64_t size;
  bool writable = false;
  GpuDevice* gpu = nullptr;  // What has imported it, if it is GPU memory.
};

// One Attach stream, or one client of the fd socket. Thread-safe.
class Connection {
 public:
  // `socket` is not valid for an Attach stream.
  Connection(uint64_t id, Fd socket) : id_(id), socket_(std::move(socket)) {}

  uint64_t id() const { return id_; }
  const Fd& socket() const { return socket_; }

  absl::Status AddRegion(uint64_t region_id, Region region);
  // Returns whether it is unmapped now. One that a push is reading goes when the push ends, or,
  // with `only_if_unused`, stays.
  bool RemoveRegion(uint64_t region_id, bool only_if_unused);
  absl::StatusOr<std::shared_ptr<const Region>> FindRegion(uint64_t region_id) const;

 private:
  const uint64_t id_;
  const Fd socket_;
  mutable Mutex mutex_;
  std::map<uint64_t, std::shared_ptr<const Region>> regions_ ABSL_GUARDED_BY(mutex_);
};

// Thread-safe.
class Connections {
 public:
  // `registry` outlives it.
  explicit Connections(Registry& registry) : registry_(registry) {}

  Devices& devices() const { return registry_.devices(); }

  std::shared_ptr<Connection> Open(Fd socket);

  // Its holds end, and the runs behind it that have not finished count as crashed. Harmless to
  // repeat.
  void Close(uint64_t id);

  // As Registry::Hold. For the thread that will close the connection.
  absl::Status Hold(uint64_t id, const std::string& name) { return registry_.Hold(name, id); }

  // As Registry::DeleteSpent, and logs each.
  void DeleteSpent();

  bool IsOpen(uint64_t id) const;
  bool empty() const;

  // A client of the fd socket, or an error that explains what shared memory needs.
  absl::StatusOr<std::shared_ptr<Connection>> FindLocal(uint64_t id) const;

 private:
  Registry& registry_;
  mutable Mutex mutex_;
  std::map<uint64_t, std::shared_ptr<Connection>> open_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ema

#endif  // EMA_SERVER_RPC_CONNECTIONS_H_
