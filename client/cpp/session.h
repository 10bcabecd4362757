// One registration of a model with the daemon, and the calls that are made under it.

#ifndef EMA_CLIENT_CPP_SESSION_H_
#define EMA_CLIENT_CPP_SESSION_H_

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/capture.h"
#include "client/cpp/channel.h"
#include "client/cpp/transports.h"
#include "common/byte_stream.h"
#include "ema/tracker.h"

namespace ema {

namespace v1 {
class SharedWeights;
}

// What a registration sends.
struct InitialState {
  Manifest manifest;
  std::vector<StreamedTensor> data;
  // With saved averages: the step and samples that they go on from, and each track's own.
  int64_t step = 0;
  int64_t samples = 0;
  std::vector<TrackProgress> tracks;
  Mapping downloaded;  // Holds the data that came from GPUs.
};

// Sends a Register call its manifest, in as many messages as it takes.
void WriteManifest(Call& call, const Manifest& manifest);

struct PushJob {
  uint64_t number;  // Rises from job to job, and is the ticket of its commit word.
  int64_t step;
  int64_t samples = 0;
  int64_t previous_step = 0;
  DecayOverrides decays;
  double trainer_wait_seconds = 0;
  // Both are null for a repeat of the last step, which is only counted.
  std::shared_ptr<const CapturePlan> plan;
  std::shared_ptr<const Slot> slot;
  // Whether it is sent only once its loan is confirmed, since the daemon could not take it back.
  bool verdict_first = false;
  // Slots that are no longer used. Freeing one may wait for the GPU, which the trainer must not.
  std::vector<std::shared_ptr<const Slot>> retired;
};

// The daemon counts the trainer as alive for as long as this object is. One push at a time.
class Session {
 public:
  struct Welcome {
    std::string run_id;
    uint64_t tracker_id = 0;
    bool resumed = false;
    int64_t step = 0;
    int64_t samples = 0;
    std::vector<Rule> rules;
    int64_t max_step_gap = 0;
  };

  struct Answer {
    bool sent = false;
    bool applied = false;
    bool rejected = false;
    std::vector<std::string> warnings;
  };

  // Finds or starts the daemon, settles the transport and registers. `replaced` is the tracker id
  // of the caller's earlier session, or 0.
  static absl::StatusOr<std::unique_ptr<Session>> Open(const Client& client,
                                                       const TrackerOptions& options,
                                                       const TrackedModel& model,
                                                       const InitialState& initial,
                                                       uint64_t replaced, const Notify& notify);

  const Welcome& welcome() const { return welcome_; }
  Transports& transports() const { return *transports_; }

  // Returns once the daemon has dealt with the push.
  absl::StatusOr<Answer> Push(const PushJob& job, Patience patience);

  // UNAVAILABLE while the daemon is away, and NOT_FOUND if it came back without this run.
  absl::Status CheckRun(const Patience& patience);

  absl::Status Finish(bool failed, double trainer_wait_seconds, const Patience& patience);

 private:
  Session(std::shared_ptr<Channel> channel, std::string name);

  // Returns the connection's id.
  absl::StatusOr<uint64_t> Attach(const Patience& patience);
  // Offers the job's memory to the daemon, and says where each tensor is in it.
  absl::Status Share(const PushJob& job, v1::SharedWeights& shared, const Patience& patience);

  const std::shared_ptr<Channel> channel_;
  const std::string name_;
  std::unique_ptr<Transports> transports_;
  std::unique_ptr<Call> attachment_;  // Stands in for the link where there is no fd socket.
  Welcome welcome_;
};

}  // namespace ema

#endif  // EMA_CLIENT_CPP_SESSION_H_
