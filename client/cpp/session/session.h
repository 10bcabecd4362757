// One registration of a model with the daemon, and the calls that are made under it.

#ifndef EMA_CLIENT_CPP_SESSION_SESSION_H_
#define EMA_CLIENT_CPP_SESSION_SESSION_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/capture/capture_plan.h"
#include "client/cpp/capture/side_stream.h"
#include "client/cpp/capture/wait_meter.h"
#include "client/cpp/connection/channel.h"
#include "client/cpp/session/transports.h"
#include "common/base/mutex.h"
#include "common/protocol/byte_stream.h"
#include "common/protocol/delta.h"
#include "ema/tracker.h"

namespace ema {

namespace v1 {
class PushRequest;
class PushResponse;
class RegisterRequest;
class RegisterResponse;
class SharedWeights;
}  // namespace v1

// What a registration sends.
struct InitialState {
  Manifest manifest;
  std::vector<StreamedTensor> data;
  // With saved averages: the step and samples that they go on from, and each track's own.
  int64_t step = 0;
  int64_t samples = 0;
  std::vector<TrackProgress> tracks;
  std::vector<Mapping> memory;  // Holds the data that is not the caller's.
  std::string run_id;           // Empty leaves it to the daemon.
  std::string lineage;
  uint64_t call_id = 0;  // For Session::GiveUp.
};

struct PushJob {
  uint64_t number;  // Rises from job to job, and is the ticket of its commit word.
  int64_t step;
  int64_t samples = 0;
  int64_t previous_step = 0;
  DecayOverrides decays;
  TrainerTimes times;
  // Both are null for a repeat of the last step, which is only counted.
  std::shared_ptr<const CapturePlan> plan;
  std::shared_ptr<const Slot> slot;
  std::vector<SideStream::Issued> side_copies;  // Into the slot.
  // Whether it is sent only once its loan is confirmed, since the daemon could not take it back.
  bool verdict_first = false;
  bool as_delta = false;
  // Slots that are no longer used. Freeing one may wait for the GPU, which the trainer must not.
  std::vector<std::shared_ptr<const Slot>> retired;
  // If set, this is no push. It makes sure that the daemon still has the run, after a call of the
  // trainer's own that ended like this.
  std::optional<absl::Status> check;
};

// The daemon counts the trainer as alive for as long as this object is. It lasts through cut
// connections and from one daemon to the next. `Push`, `Conclude` and all that reconnects are for
// one thread.
class Session {
 public:
  struct Welcome {
    std::string run_id;
    uint64_t tracker_id = 0;
    bool resumed = false;
    int64_t step = 0;
    int64_t samples = 0;
    std::vector<Rule> rules;
    int64_t since = 0;
    int64_t max_step_gap = 0;
    std::string lineage;
  };

  struct Answer {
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

  // For an Open that was cut short. Afterwards it has either taken effect, or never will.
  static absl::Status GiveUp(const Client& client, uint64_t call_id, const Patience& patience);

  const Welcome& welcome() const { return welcome_; }
  Transports& transports() const { return *transports_; }

  // As Transports::ProbeGpus. Call it while no push is pending.
  absl::Status ProbeGpus(const std::set<int>& gpus, const Patience& patience, const Notify& notify);

  // Reads the weights of a job that goes as a delta. Call it once, before Push.
  void Encode(const PushJob& job);

  // Returns once the daemon has dealt with the push.
  absl::StatusOr<Answer> Push(const PushJob& job, Patience patience);

  // Call it when a push's commit word can no longer move, and before the next push.
  void Conclude(const PushJob& job);

  // The last step that the daemon is known to have dealt with.
  int64_t answered_step() const { return answered_step_; }

  // These three are for any thread.
  // The last step that is known to outlast the daemon: in a checkpoint, or in a state that it
  // loaded.
  int64_t safe_step() const { return safe_step_; }
  // Whether a local daemon was seen to end, and no other has the run yet.
  bool lost_daemon() const { return lost_daemon_; }
  bool DaemonAnswers(const Patience& patience) const {
    return channel_->CheckHealth(patience).ok();
  }

  absl::Status Finish(bool failed, const TrainerTimes& times, const Patience& patience,
                      const Notify& notify);

  // The rest is in reconnect.cc.

  // Whether a local daemon has ended while the run was going on. It never waits.
  bool HasLostDaemon();
  // Whether the run has to be claimed again, as far as that can be told after a call that ended
  // with `outcome`. Over TCP it may ask the daemon, and one that is hung is an error.
  absl::StatusOr<bool> IsCut(const absl::Status& outcome, const Patience& patience);

  // Claims the run again: with the version that was kept if the daemon is a new one, and otherwise
  // at whatever version the daemon has. UNAVAILABLE if none is back within `wait` seconds. `job` is
  // the push that was cut short, or null.
  absl::Status Reconnect(const PushJob* job, double wait, const Patience& patience,
                         const Notify& notify);

  // After Reconnect: whether the job still has to be applied and still can be. Readies it if so.
  bool PrepareReplay(const PushJob& job) const;

 private:
  Session(std::shared_ptr<Channel> channel, TrackerOptions options, Manifest manifest);

  // Returns the connection's id. `attachment` stands in for the link where there is no fd socket.
  absl::StatusOr<uint64_t> Attach(std::unique_ptr<Call>& attachment, const Patience& patience);
  v1::RegisterRequest Header(const InitialState& initial, uint64_t connection_id) const;
  // Also takes the daemon's step and rules as they are now, and keeps the version if it was sent.
  absl::StatusOr<v1::RegisterResponse> Register(const v1::RegisterRequest& header,
                                                const InitialState& initial,
                                                const Patience& patience);
  // Offers the job's memory to the daemon, and says where each tensor is in it.
  absl::Status Share(const PushJob& job, v1::SharedWeights& shared, const Patience& patience);

  // The daemon has these weights as step 0, so even the first push is only a delta.
  void EncodeRegistration(const InitialState& initial);
  // Sends the changes, and then, if the daemon asks for them, the whole weights.
  absl::Status PushDelta(v1::PushRequest& request, const Patience& patience,
                         v1::PushResponse& response);

  bool KeepsVersions() const;
  // For a job that has been committed. With no version, the one that was kept is of no more use.
  void Keep(const PushJob& job, std::optional<KeptVersion> version);
  // Commits a push whose version was complete when its daemon died.
  absl::Status Salvage(const PushJob& job, const Patience& patience);
  absl::Status Rejoin(const Patience& patience, const Notify& notify);

  const std::shared_ptr<Channel> channel_;
  const TrackerOptions options_;
  Manifest manifest_;  // With the rules of `kept_`.
  std::unique_ptr<Transports> transports_;
  std::unique_ptr<Call> attachment_;
  Welcome welcome_;

  // The trainer's thread probes GPUs over the link, which an idle sender may be replacing.
  Mutex link_mutex_;
  DeltaEncoder encoder_;
  std::optional<int64_t> encoded_step_;
  std::optional<int64_t> base_step_;  // What its changes lead from.
  std::optional<KeptVersion> kept_;
  uint64_t kept_job_ = 0;
  int64_t answered_step_ = 0;
  int64_t answered_samples_ = 0;
  std::atomic<int64_t> safe_step_ = 0;
  std::atomic<bool> lost_daemon_ = false;
  std::atomic<bool> finished_ = false;
};

}  // namespace ema

#endif  // EMA_CLIENT_CPP_SESSION_SESSION_H_
