// One step that every shard of a model has pinned.

#ifndef EMA_CLIENT_CPP_SHARDS_SHARD_PINS_H_
#define EMA_CLIENT_CPP_SHARDS_SHARD_PINS_H_

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "client/cpp/shards/family.h"

namespace ema {

// The pins last as long as it does. In a forked child, destruction does nothing.
class ReservedStep {
 public:
  struct Wish {
    std::optional<int64_t> step;  // By default, the first that all the shards can have.
    bool mixed_steps = false;     // Each shard as it is now.
    double timeout = 0;
  };

  struct Pin {
    int rank;
    std::string name;
    std::shared_ptr<Channel> daemon;
    std::unique_ptr<Call> call;
    uint64_t id = 0;
    bool pinned = false;
    int64_t step = 0;
    RunState state = RunState::kRunning;
  };

  // Tries again, further ahead, when a shard passes the step before it hears of it. An error names
  // the ranks that are missing, late or dead.
  static absl::StatusOr<std::unique_ptr<ReservedStep>> Make(Daemons daemons,
                                                            const std::string& name,
                                                            const Wish& wish,
                                                            const Patience& patience);
  // Takes over pins that some other call holds.
  static std::unique_ptr<ReservedStep> Of(std::vector<Pin> pins);
  ~ReservedStep();

  const std::vector<Pin>& pins() const { return pins_; }

 private:
  enum class Outcome : uint8_t { kPinned, kMissed, kStalled };

  ReservedStep() = default;

  // With `may_stall`, it gives up on a step that the job has paused short of.
  absl::StatusOr<Outcome> Try(const Family& family, std::optional<int64_t> step, bool may_stall,
                              absl::FunctionRef<bool()> out_of_time, const Patience& patience);

  std::vector<Pin> pins_;
};

}  // namespace ema

#endif  // EMA_CLIENT_CPP_SHARDS_SHARD_PINS_H_
