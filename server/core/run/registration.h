// What a trainer asks for when it comes to a model, and what it is told.

#ifndef EMA_SERVER_CORE_RUN_REGISTRATION_H_
#define EMA_SERVER_CORE_RUN_REGISTRATION_H_

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "common/base/stopwatch.h"
#include "common/protocol/stats.h"
#include "common/schedule/schedule.h"
#include "common/tensor/tensor.h"
#include "server/core/run/lineage.h"

namespace ema {

// As ema.v1.SavedState.
struct SavedProgress {
  int64_t step = 0;
  int64_t samples = 0;
  std::vector<TrackProgress> tracks;
  uint64_t tracker_id = 0;
  bool imported = false;
  Lineage lineage;
};

// What names a run and its trainer from one daemon to the next. As ema.v1.Recovery.
struct RunIdentity {
  std::string run_id;
  uint64_t tracker_id = 0;
  int64_t since = 0;
};

// What a trainer asks to register.
struct Registration {
  bool imported() const { return saved && saved->imported; }

  std::string name;
  std::vector<TrackSpec> tracks;
  Manifest manifest;
  Dtype shadow = Dtype::kFloat32;
  std::string device;
  IfExists if_exists = IfExists::kError;
  uint64_t connection_id = 0;
  std::optional<SavedProgress> saved;
  bool transient = false;
  std::optional<RunIdentity> recovery;  // Of a run that goes on, instead of a new one.
  std::string run_id;                   // For a new one. Empty means a random one.
  std::optional<RunState> restored;     // For a run from a checkpoint, the state that it had there.
  Stopwatch awaited;                    // Since the start of the daemon that has restored it.
  bool in_place = false;
  bool shares_memory = false;   // Whether its pushes will come in slots of its own.
  std::set<size_t> unfinished;  // The saved tracks that Upload::Complete makes, and no data holds.
};

absl::Status ValidateRegistration(const Registration& registration);

// For a registration whose name is that of a run with a live trainer.
absl::Status NameInUse();

// A mismatch error unless the tracks have the same names.
absl::Status CheckSameTracks(const std::vector<TrackSpec>& given,
                             const std::vector<TrackSpec>& registered);
// A mismatch error that names the first tensor which a resume cannot go on with.
absl::Status CheckSameTensors(const Manifest& given, const Manifest& registered);

// As ema.v1.RegisterResponse.
struct Registered {
  std::string run_id;
  uint64_t tracker_id = 0;
  bool resumed = false;
  int64_t step = 0;
  int64_t samples = 0;
  std::vector<Rule> rules;
  std::string device;
  std::string gpu_uuid;
  std::vector<std::string> warnings;
  int64_t since = 0;
  std::string lineage;
};

}  // namespace ema

#endif  // EMA_SERVER_CORE_RUN_REGISTRATION_H_
