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
#include "client/cpp/session/initial_state.h"
#include "client/cpp/session/job_queue.h"
#include "client/cpp/session/transports.h"
#include "common/base/mutex.h"
#include "common/protocol/delta.h"

namespace ema {

namespace v1 {
class PushRequest;
class PushResponse;
class RegisterRequest;
class RegisterResponse;
}  // namespace v1

// The daemon counts the trainer as alive for as long as this object is. It lasts through cut
// connections and from one daemon to the next.
class Session {
 public:
  struct Welcome {
    std::string run_id;
    uint64_t tracker_id = 0;
    bool resumed = false;
    std::vector<Rule> rules;
    int64_t since = 0;
    int64_t max_step_gap = 0;
    std::string lineage;
    std::vector<int64_t> checkpoint_steps;
  };

  struct Answer {
    bool applied = false;
    bool rejected = false;
    std::vector<std::string> warnings;
    std::string disk_warning;
    bool made_casts = false;
  };

  // Finds or starts the daemon, settles the transport and registers. `replaced` is the tracker id
  // of the caller's earlier session, or 0.
  static absl::StatusOr<std::unique_ptr<Session>> Open(const Client& client,
                                                       const TrackerOptions& options,
                                                       const TrackedModel& model,
                                                       const InitialState& initial,
                                                       uint64_t replaced, const Notify& notify);

  // For an Open that was cut short. Afterwards it has either taken effect, or never will.
  static absl::Status GiveUp(const Client& client, uint64_t call_id, const Patience& patience) {
    return client.daemons_[0]->GiveUp(call_id, patience);
  }

  // For any thread.

  const Welcome& welcome() const { return welcome_; }
  const Transports& transports() const { return *transports_; }
  const std::string& address() const { return channel_->address().text; }
  // Whether the daemon sends each version, so that it can be kept for the next.
  bool KeepsVersions() const {
    return transports_->shares_memory() && transports_->shadow_gpu().empty();
  }
  // The last step that is known to outlast the daemon: in a checkpoint, or in a loaded state.
  int64_t safe_step() const { return safe_step_; }
  // Whether a local daemon was seen to end, and no other has the run yet.
  bool lost_daemon() const { return lost_daemon_; }
  bool is_finished() const { return finished_; }
  absl::Status CheckHealth(const Patience& patience) const {
    return channel_->CheckHealth(patience);
  }
  // As TakeSome, of the daemon's newest version.
  absl::StatusOr<Snapshot> PullSome(const std::string& track, std::optional<Dtype> dtype,
                                    const std::vector<uint32_t>& positions,
                                    const Patience& patience) const;

  // For the trainer's thread, while no push is pending.

  absl::Status ProbeGpus(const std::set<int>& gpus, const Patience& patience, const Notify& notify);
  absl::Status Finish(bool failed, const TrainerTimes& times, const Patience& patience,
                      const Notify& notify);

  // For the sender's thread, once there is one.

  // The last step that the daemon is known to have dealt with.
  const Position& answered() const { return answered_; }
  // Reads the weights of a job that goes as a delta. Call it once, before Push.
  void Encode(const PushJob& job);
  // Both return once the daemon has dealt with it.
  absl::StatusOr<Answer> Push(const PushJob& job, Patience patience);
  absl::StatusOr<Answer> Repeat(const PushHeader& header, const Patience& patience);
  // Has the next push carry this one, which is not made.
  void Skip(const PushHeader& header);
  // Has the daemon answer that step, so that nobody waits for it.
  absl::Status ReportSkip(const PushHeader& header, const Patience& patience);

  // As LocalLink::TakeVersion. A registration's ticket is 0.
  std::optional<KeptVersion> TakeVersion(uint32_t ticket);
  // Keeps the blocks that the daemon has sent, and lets go of those that it has done with.
  void TendBlocks();
  // For a push that was committed, answered or not. Returns whether its version had `rules`.
  bool NoteCommit(const Position& position, const std::vector<Rule>& rules);
  // Whether a local daemon has ended while the run was going on. It never waits.
  bool HasLostDaemon();
  // Asks the daemon whether it counts the model's trainer as alive.
  absl::StatusOr<bool> IsRunning(const Patience& patience) const;
  absl::Status EnsureDaemon(const Patience& patience, const Notify& notify) const;
  // Passes on a daemon's warning about its disk, once in a process.
  void TellOfDisk(const std::string& warning, const Notify& notify) const;
  // Registers the same run again: with `version`, or if that is null, with the daemon's own.
  // `unfinished` is there if the version has tracks that are. The kept blocks go with it.
  absl::Status Rejoin(const KeptVersion* version, const std::optional<PushedWeights>& unfinished,
                      const Patience& patience);

 private:
  Session(std::shared_ptr<Channel> channel, TrackerOptions options, Manifest manifest);

  v1::RegisterRequest Header(const InitialState& initial) const;
  // Also takes the daemon's step and rules as they are now.
  absl::StatusOr<v1::RegisterResponse> Register(v1::RegisterRequest request,
                                                const InitialState& initial,
                                                const Patience& patience);
  v1::PushRequest Header(const PushHeader& push) const;
  // Sends the changes, and then, if the daemon asks for them, the whole weights.
  absl::StatusOr<v1::PushResponse> PushDelta(v1::PushRequest& request, const Patience& patience);
  absl::StatusOr<Answer> Hear(const absl::StatusOr<v1::PushResponse>& response);

  const std::shared_ptr<Channel> channel_;
  const TrackerOptions options_;
  Manifest manifest_;  // With the rules of the daemon's newest version.
  std::unique_ptr<Transports> transports_;
  std::unique_ptr<Call> attachment_;  // Stands in for the link where there is no fd socket.
  Welcome welcome_;

  // The trainer's thread probes GPUs over the link, which an idle sender may be replacing.
  Mutex link_mutex_;
  std::vector<KeptBlock> blocks_;  // The oldest first.
  DeltaEncoder encoder_;
  std::optional<int64_t> encoded_step_;
  std::optional<int64_t> base_step_;  // What its changes lead from.
  Position answered_;
  std::vector<PushHeader> skipped_;  // Since the last push that was answered.
  std::atomic<int64_t> safe_step_ = 0;
  std::atomic<bool> lost_daemon_ = false;
  std::atomic<bool> finished_ = false;
};

}  // namespace ema

#endif  // EMA_CLIENT_CPP_SESSION_SESSION_H_
