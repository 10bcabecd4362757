// The clients that are attached, and the memory that they have offered.

#ifndef EMA_SERVER_RPC_CONNECTIONS_CONNECTIONS_H_
#define EMA_SERVER_RPC_CONNECTIONS_CONNECTIONS_H_

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "common/base/mutex.h"
#include "common/os/memfd.h"
#include "server/core/model/registry.h"
#include "server/rpc/connections/access.h"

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

  // What a client of the fd socket has shown that it may do. For that socket's thread.
  Right right() const { return right_; }
  void set_right(Right right) { right_ = right; }

  absl::Status AddRegion(uint64_t region_id, Region region);
  // Returns whether it is unmapped now. One that a push is reading goes when the push ends, or,
  // with `only_if_unused`, stays.
  bool RemoveRegion(uint64_t region_id, bool only_if_unused);
  absl::StatusOr<std::shared_ptr<const Region>> FindRegion(uint64_t region_id) const;

 private:
  const uint64_t id_;
  const Fd socket_;
  Right right_ = Right::kNone;
  mutable Mutex mutex_;
  std::map<uint64_t, std::shared_ptr<const Region>> regions_ ABSL_GUARDED_BY(mutex_);
};

// A connection is a stranger until it is used to train or to read. Only readers are refused at the
// limit, so a trainer always gets in. Strangers make way for newer ones. Thread-safe.
class Connections {
 public:
  // `registry` outlives it.
  explicit Connections(Registry& registry, Access access = {});

  Devices& devices() const { return registry_.devices(); }

  const Access& access() const { return access_; }

  // `hang_up` makes the connection's thread close it. It is called under a lock, and never after
  // Close. A socket needs none.
  std::shared_ptr<Connection> Open(Fd socket, std::function<void()> hang_up = nullptr);

  // From now on the connection counts towards no limit.
  void AdmitTrainer(uint64_t id);
  // Counts the connection as a reader's until it is closed, unless it is a trainer's.
  absl::Status AdmitReader(uint64_t id);
  // Counts a reader's call that has no connection, and may last.
  absl::StatusOr<Claim> AdmitStream();
  // Counts a snapshot as held.
  absl::StatusOr<Claim> AdmitSnapshot();

  // Gives a reservation an id, under which other calls find it for as long as it lives.
  uint64_t AddReservation(const std::shared_ptr<Reservation>& reservation);
  absl::StatusOr<std::shared_ptr<Reservation>> FindReservation(uint64_t id) const;

  // Its holds end, and the runs behind it that have not finished count as crashed. Harmless to
  // repeat.
  void Close(uint64_t id);

  // As Registry::Hold. For the thread that will close the connection.
  absl::Status Hold(uint64_t id, const std::string& name);

  bool IsOpen(uint64_t id) const;
  bool empty() const;

  // A client of the fd socket, or an error that explains what shared memory needs.
  absl::StatusOr<std::shared_ptr<Connection>> FindLocal(uint64_t id) const;

 private:
  struct Stranger {
    uint64_t id;
    std::function<void()> hang_up;
  };

  absl::StatusOr<Claim> CountReader();
  void ForgetStranger(uint64_t id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Whether the process's limits allow a reader more.
  absl::Status CheckRoomForReader();

  Registry& registry_;
  const Access access_;
  Quota readers_;
  Quota snapshots_;
  Mutex probing_;  // Readers that tried threads at once would take those that they are to leave.
  mutable Mutex mutex_;
  std::deque<Stranger> strangers_ ABSL_GUARDED_BY(mutex_);  // The oldest first.
  std::map<uint64_t, std::weak_ptr<Reservation>> reservations_ ABSL_GUARDED_BY(mutex_);
  std::map<uint64_t, Claim> reading_ ABSL_GUARDED_BY(mutex_);
  std::map<uint64_t, std::shared_ptr<Connection>> open_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ema

#endif  // EMA_SERVER_RPC_CONNECTIONS_CONNECTIONS_H_
