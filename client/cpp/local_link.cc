#include "client/cpp/local_link.h"

#include <poll.h>
#include <pthread.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstring>
#include <mutex>
#include <set>
#include <utility>

#include "common/fd_socket.h"
#include "common/random_id.h"
#include "common/status.h"
#include "ema/v1/fd_socket.pb.h"

namespace ema {
namespace {

// The sockets that a forked child must close. A plain mutex, since fork's handlers hold it.
struct OpenSockets {
  std::mutex mutex;
  std::set<int> fds;
};

OpenSockets& Sockets() {
  static OpenSockets* const sockets = [] {
    pthread_atfork([] { Sockets().mutex.lock(); }, [] { Sockets().mutex.unlock(); },
                   [] {
                     for (const int fd : Sockets().fds) close(fd);
                     Sockets().fds.clear();
                     Sockets().mutex.unlock();
                   });
    return new OpenSockets();
  }();
  return *sockets;
}

}  // namespace

absl::StatusOr<std::shared_ptr<const SharedRegion>> SharedRegion::Create(const char* name,
                                                                         int64_t size,
                                                                         bool daemon_writes) {
  static std::atomic<uint64_t> last_id = 0;
  EMA_ASSIGN_OR_RETURN(Fd fd, CreateMemfd(name, size));
  return std::make_shared<const SharedRegion>(
      SharedRegion{++last_id, std::move(fd), size, daemon_writes});
}

absl::StatusOr<std::unique_ptr<LocalLink>> LocalLink::Connect(const Channel& channel,
                                                              const Patience& patience) {
  EMA_RETURN_IF_ERROR(CheckNotForked());
  if (!channel.address().is_local()) {
    return absl::NotFoundError("the daemon is reached over TCP, and not at a unix: address");
  }
  std::unique_ptr<LocalLink> link;
  {
    const std::lock_guard lock(Sockets().mutex);
    absl::StatusOr<Fd> socket = ConnectForPackets(channel.address().fd_socket_path());
    if (!socket.ok()) return absl::NotFoundError(socket.status().message());
    Sockets().fds.insert(socket->get());
    link.reset(new LocalLink(channel, *std::move(socket)));
  }
  v1::FdResponse response;
  EMA_RETURN_IF_ERROR(link->Receive(response, patience).status());
  link->id_ = response.hello().connection_id();
  return link;
}

LocalLink::~LocalLink() {
  const std::lock_guard lock(Sockets().mutex);
  Sockets().fds.erase(socket_.get());
  socket_ = Fd();
}

absl::StatusOr<std::vector<Fd>> LocalLink::Receive(v1::FdResponse& response,
                                                   const Patience& patience) {
  EMA_RETURN_IF_ERROR(channel_.Explain(Await(patience, [&] {
    pollfd polled{socket_.get(), POLLIN};
    return poll(&polled, 1, kWaitSlice.count()) > 0;
  })));
  absl::StatusOr<Packet> packet = ReceivePacket(socket_);
  if (!packet.ok()) return WithContext(packet.status(), "the daemon at " + channel_.address().text);
  if (!response.ParseFromString(packet->bytes)) {
    return absl::InternalError("the daemon's packet cannot be parsed");
  }
  return std::move(packet->fds);
}

absl::StatusOr<uint64_t> LocalLink::OfferOne(const std::shared_ptr<const SharedRegion>& region,
                                             const Patience& patience) {
  v1::FdRequest request;
  request.mutable_offer()->set_region_id(region->id);
  request.mutable_offer()->set_size(region->size);
  request.mutable_offer()->set_writable(region->daemon_writes);
  EMA_RETURN_IF_ERROR(
      SendPacket(socket_, request.SerializeAsString(), std::array{region->fd.get()}));
  offered_[region->id] = region;
  // A daemon that was hung also answers the offers that timed out meanwhile.
  v1::FdResponse response;
  for (++unread_answers_; unread_answers_ > 0; --unread_answers_) {
    EMA_RETURN_IF_ERROR(Receive(response, patience).status());
  }
  if (response.has_offered()) return response.offered().first_word();
  offered_.erase(region->id);
  return absl::Status(static_cast<absl::StatusCode>(response.refused().code()),
                      "the daemon refused shared memory: " + response.refused().message());
}

absl::Status LocalLink::Probe(const Patience& patience) {
  const uint64_t written = RandomId();
  EMA_ASSIGN_OR_RETURN(const auto region, SharedRegion::Create("ema-probe", sizeof(written), true));
  EMA_ASSIGN_OR_RETURN(const Mapping mapping,
                       Mapping::OfFile(region->fd, region->size, Mapping::Access::kWrite));
  std::memcpy(mapping.data(), &written, sizeof(written));
  EMA_ASSIGN_OR_RETURN(const uint64_t read, OfferOne(region, patience));
  if (read == written) return absl::OkStatus();
  return absl::InternalError("the daemon did not see what was written to shared memory");
}

absl::Status LocalLink::Offer(const std::vector<std::shared_ptr<const SharedRegion>>& regions,
                              const Patience& patience) {
  for (auto next = offered_.begin(); next != offered_.end();) {
    const auto entry = next++;
    if (!entry->second.expired()) continue;
    v1::FdRequest request;
    request.mutable_withdraw()->set_region_id(entry->first);
    EMA_RETURN_IF_ERROR(SendPacket(socket_, request.SerializeAsString()));
    offered_.erase(entry);
  }
  for (const std::shared_ptr<const SharedRegion>& region : regions) {
    if (!offered_.contains(region->id)) EMA_RETURN_IF_ERROR(OfferOne(region, patience).status());
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Fd>> LocalLink::ReceiveBuffers(const Patience& patience) {
  v1::FdResponse response;
  return Receive(response, patience);
}

}  // namespace ema
