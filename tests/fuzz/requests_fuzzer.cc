// The input is the messages of Register, Push and Snapshot calls, which the real handlers serve.
// Records of one kind in a row are one call. Ids that cannot be guessed are filled in.

#include <algorithm>
#include <span>

#include "server/rpc/handlers/handlers.h"
#include "tests/fuzz/fuzzed_daemon.h"

namespace ema {
namespace {

constexpr uint64_t kRegionId = 1;
constexpr int64_t kRegionBytes = 4096;

class Trainer {
 public:
  Trainer() {
    static const Fd memory = CreateMemfd("weights", kRegionBytes).value();
    const Region region = Region::OfMemfd(memory, kRegionBytes, true).value();
    std::fill_n(region.memory.get(), kRegionBytes, std::byte{0});
    Require(daemon_.connection->AddRegion(kRegionId, region).ok(), "there is a region");
  }

  absl::Status Call(std::span<const Record> records) {
    const auto cancelled = [] { return false; };
    static auto* const no_folder = new Checkpointer(daemon_.registry, RealFileSystem(), {});
    CallContext call{daemon_.registry, daemon_.connections, *no_folder, cancelled};
    const auto read = [&](auto& message) {
      if (records.empty() || !message.ParseFromString(records.front().bytes)) return false;
      records = records.subspan(1);
      FillIn(message);
      return true;
    };
    const int kind = records.front().kind % 3;
    if (kind == 0) {
      v1::RegisterResponse response;
      absl::Status status = HandleRegister(call, read, response);
      if (status.ok()) tracker_id_ = response.tracker_id();
      return status;
    }
    if (v1::PushResponse response; kind == 1) return HandlePush(call, read, response);
    v1::SnapshotRequest request;
    if (!read(request)) return absl::OkStatus();
    return HandleSnapshot(call, request, [](const v1::SnapshotResponse& /*part*/) { return true; });
  }

 private:
  void FillIn(v1::RegisterRequest& request) const {
    if (request.header().connection_id() != 1) return;
    request.mutable_header()->set_connection_id(daemon_.connection->id());
  }

  void FillIn(v1::PushRequest& request) const {
    if (!request.has_header()) return;
    v1::PushHeader& header = *request.mutable_header();
    if (header.tracker_id() == 0) header.set_tracker_id(tracker_id_);
    if (header.has_shared()) header.mutable_shared()->set_connection_id(daemon_.connection->id());
  }

  void FillIn(v1::SnapshotRequest& request) const {
    if (request.connection_id() == 1) request.set_connection_id(daemon_.connection->id());
    if (request.tracker_id() == 1) request.set_tracker_id(tracker_id_);
  }

  FuzzedDaemon daemon_;
  uint64_t tracker_id_ = 0;
};

void Fuzz(std::span<const Record> records) {
  Trainer trainer;
  while (!records.empty()) {
    size_t count = 1;
    while (count < records.size() && records[count].kind == records[0].kind) ++count;
    RequireClear(trainer.Call(records.first(count)));
    records = records.subspan(count);
  }
}

}  // namespace
}  // namespace ema

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  ema::Fuzz(ema::RecordsOf(data, size));
  return 0;
}
