// Pushes a model's weights to the daemon as it trains. client.h lists the kinds of error.

#ifndef EMA_CLIENT_CPP_EMA_TRACKER_H_
#define EMA_CLIENT_CPP_EMA_TRACKER_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/schedule/schedule.h"
#include "ema/client.h"
#include "ema/weight_source.h"

namespace ema {

enum class Transport : uint8_t { kAuto, kShm, kStream, kCudaIpc, kDelta };

// What a failure of the daemon does to the trainer. The trainer's own mistakes are always errors.
enum class OnError : uint8_t { kRaise, kContinue };

// What a push does if it would have to wait for the daemon. A step that is skipped is a gap.
enum class WhenBusy : uint8_t { kWait, kSkip };

// Something that the user should know, and that is no error.
struct Notice {
  enum class Kind : uint8_t {
    kInfo,
    kDaemonStarted,
    kWarning,       // The average is not what the user would expect.
    kSlowPath,      // The average is right, but costs more than it could.
    kRecovered,     // The daemon was lost, and the run goes on whole.
    kNotDurable,    // The run has ended, and its checkpoint has failed.
    kHousekeeping,  // The daemon's disk is filling up, or it does not honour a variable.
  };

  Kind kind;
  std::string text;
};

// Which rule each tensor gets.
struct RuleOptions {
  Rule buffers = Rule::kAverage;  // Or kCopy.
  Rule frozen = Rule::kOnce;      // Or kCopy, kAverage or kIgnore.
  std::vector<std::string> copy_names;
  std::vector<std::string> ignore_names;
};

// One of the shards of a model, each of which has a tracker. Its weights say which parts they are.
struct ShardOptions {
  int rank = 0;
  int count = 1;
  // The same for all the shards, and new for each job. So that their runs stay alike, each must
  // call LoadState and Refresh as often as the others.
  std::string job_id;
};

struct TrackerOptions {
  std::string name;
  std::vector<TrackSpec> tracks;
  ClientOptions client;
  Transport transport = Transport::kAuto;
  // "cpu", "cuda:N" in this process's numbering, a GPU's UUID, or "cuda" for the weights' own GPU
  // or else the daemon's first. Empty means the daemon's --device.
  std::string shadow_device;
  Dtype shadow_dtype = Dtype::kFloat32;
  RuleOptions rules;
  IfExists if_exists = IfExists::kError;
  OnError on_error = OnError::kRaise;
  // The threads that copy weights, the caller's included.
  int threads = 1;
  // What is started when no address is set and nobody listens. Looked up in $PATH.
  std::string daemon_program = "emad";
  // Called on the thread that called the tracker. By default all but kInfo go to stderr.
  std::function<void(const Notice&)> on_notice;
  // Leaves the registration to the first LoadState, so that the weights are not sent as well. Until
  // then, Push, Wait, GetSnapshot and SaveState fail.
  bool await_state = false;
  // Has the daemon delete the model once the run is over and nobody holds it. See Client::Hold.
  bool transient = false;
  ShardOptions shard;
  // With kSkip, the daemon is lent no live weights. A shard and PushDelta refuse it.
  WhenBusy when_busy = WhenBusy::kWait;
  // Called on another thread when weights that were lent on a GPU have all reached the host. It
  // must not block, and should have Tracker::EndIdleLoan called soon. Without it, such a loan lasts
  // until the fence, and so takes the daemon a spare buffer.
  std::function<void()> on_loan_copied;
  // If set, it gets the one notice that cannot wait for the call to return, that the call is
  // waiting for the daemon. Otherwise `on_notice` does.
  std::function<void(const Notice&)> on_long_wait;
};

struct PushOptions {
  std::optional<int64_t> step;  // By default the last one plus 1.
  // Overrides the schedule for each step covered: `decay` for a lone track, or else `decays`.
  std::optional<double> decay;
  DecayOverrides decays;
  std::optional<int64_t> samples;  // Since the last push.
};

// When the push of step n returns, the teacher holds the average of step
// every * floor((n - lag) / every), or if that step had no update, of the last one before it.
struct TeachOptions {
  std::string track;  // Empty means the first.
  int64_t every = 1;
  int64_t lag = 1;      // With 0 the push waits for its update, and with 1 that overlaps a step.
  bool buffers = true;  // Whether the teacher's buffers are written too.
  bool fill = true;     // Whether it gets the present average at once, or keeps what it has.
  bool hashes = false;  // Whether WeightSource::NoteWritten is given any.
};

// What a step has added to one tensor, in row-major host memory that need last only for the call.
struct TensorDelta {
  std::string name;
  Dtype dtype = Dtype::kFloat32;
  std::vector<int64_t> shape;  // The tensor's, or with `rows`, that of so many of its rows.
  const void* values = nullptr;
  std::optional<std::vector<int64_t>> rows;
};

// All that is needed to go on with a model's averages, on any daemon.
struct TrackerState {
  struct Track {
    Snapshot snapshot;
    std::string schedule;  // Only so that a change can be warned of. Empty if it is not known.
  };

  int64_t step = 0;
  int64_t samples = 0;
  std::vector<Track> tracks;
};

// One call at a time, from any thread. In a forked child every call fails, and destruction does
// nothing.
class Tracker {
 public:
  // Registers the model, with its present weights as step 0, unless `await_state` is set.
  static absl::StatusOr<std::unique_ptr<Tracker>> Create(std::shared_ptr<WeightSource> source,
                                                         const TrackerOptions& options);

  // Closes it, as failed if an exception is on its way.
  virtual ~Tracker() = default;

  // Hands a step over and returns without waiting for the daemon. Weights that are `fenced` may be
  // lent until the next Fence; all others may be changed at once. On a GPU, both this and Fence
  // take their place in the source's current stream.
  virtual absl::Status Push(const PushOptions& options) = 0;
  absl::Status Push() { return Push({}); }

  // As Push, for weights that are those of the last push plus `deltas`. Call it after adding them
  // to the model, if that is kept up to date at all. It first waits for the push before it. On an
  // error nothing has changed.
  virtual absl::Status PushDelta(const std::vector<TensorDelta>& deltas,
                                 const PushOptions& options) = 0;

  // Call it before each write to fenced weights. It ends the loan, if there is one. A failure of
  // the daemon is left for the next Push, so that a training step is never cut short.
  virtual absl::Status Fence() = 0;

  // As Fence, before a write that is no regular part of a step, such as loading a checkpoint.
  virtual absl::Status EndLoan() = 0;

  // Ends a loan that was read to its end a while ago, so that readers see its step although no
  // fence comes. It never waits. Call it a few times a second, or not at all.
  virtual absl::Status EndIdleLoan() = 0;

  // Returns when every push has been applied.
  virtual absl::Status Wait() = 0;

  // These three see every earlier push. An empty `track` means the first.
  virtual absl::StatusOr<Snapshot> GetSnapshot(const std::string& track) = 0;
  virtual absl::StatusOr<TrackerState> SaveState() = 0;
  // Replaces the averages and the step, and starts a new run. On an error nothing changes. But a
  // call that timed out or was interrupted may have reached the daemon: the next call finds that
  // out, and then goes on from the state, with a warning.
  virtual absl::Status LoadState(const TrackerState& state) = 0;

  // While it is set, the model holds something other than its training weights, and Push fails.
  // Calls with true and false nest.
  virtual void SetAverageInUse(bool in_use) = 0;

  // Waits for the pushes, ends the run and moves lent weights back. The averages are then durable,
  // unless they are transient. With `failed`, watchers see the run as crashed. Harmless to repeat.
  // If the daemon is gone, the error or warning names the steps that are lost.
  virtual absl::Status Close(bool failed) = 0;
  absl::Status Close() { return Close(false); }

  virtual bool closed() const = 0;

  // Close in two halves, for a process that learns how it ends only when its weights are gone. The
  // first waits for the pushes. The second ends the run, and never calls the source.
  virtual absl::Status PrepareForExit() = 0;
  virtual absl::Status EndRunAtExit(bool failed) = 0;

  // The last step that was pushed.
  virtual int64_t step() const = 0;

  // Of the run up to that step. 0 once it is closed.
  virtual int64_t samples() const = 0;

  // The tensors, with the rules that the next push asks for. Empty once it is closed.
  virtual Manifest manifest() const = 0;

  // Adopts the model as it now is, and returns the names of the tensors that have changed. One that
  // is new, or has another shape, starts at its present value, and one that has gone is dropped.
  // The others keep their averages, and the step goes on. Those that are stored once are stored
  // anew, also if only their values have changed. If any has changed, it starts a new run.
  virtual absl::StatusOr<std::vector<std::string>> Refresh() {
    return absl::UnimplementedError("this tracker cannot adopt a changed model");
  }

  // Reads all of each tensor that is stored once, and warns of those that have changed. A push
  // reads only some of their bytes, so call it before an average is kept.
  virtual absl::Status CheckFrozen() { return absl::OkStatus(); }

  // Waits for the pushes, and gives the caller the host memory that they are copied into, if there
  // is any. Its first 64 bytes must be left alone. A push that comes while the caller still has it
  // takes new memory.
  virtual absl::StatusOr<std::shared_ptr<const Mapping>> BorrowSlot() { return nullptr; }

  // From now on, each push at which the step of `options` changes writes to the teacher's weights.
  // No other call does, but to finish such a push that was interrupted. They have the names of the
  // model's tensors, any float dtype, and no holes or overlaps in memory. Those that the tracker
  // ignores are left alone, and those that it stores once are written only here. On a GPU the write
  // is queued on the teacher's current stream. In an outage the teacher stays as it was. To give it
  // a teacher again replaces the options.
  virtual absl::Status Teach(const std::shared_ptr<WeightSource>& /*teacher*/,
                             const TeachOptions& /*options*/) {
    return absl::UnimplementedError("this tracker cannot teach");
  }
  virtual absl::Status StopTeaching(const WeightSource& /*teacher*/) { return absl::OkStatus(); }
};

}  // namespace ema

#endif  // EMA_CLIENT_CPP_EMA_TRACKER_H_
