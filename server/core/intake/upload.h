// Builds a model's first version from the bytes that a trainer sends.

#ifndef EMA_SERVER_CORE_INTAKE_UPLOAD_H_
#define EMA_SERVER_CORE_INTAKE_UPLOAD_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/protocol/byte_stream.h"
#include "common/protocol/stats.h"
#include "common/schedule/schedule.h"
#include "server/core/run/lineage.h"
#include "server/core/shadow/version.h"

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
};

absl::Status ValidateRegistration(const Registration& registration);

// The version is built on the host, wherever it will live. Nothing outside it changes until the
// caller installs the result. For one thread.
class Upload {
 public:
  // `registration` is valid. Refuses a model that the host has no room for. A run that is
  // recovered, or a state that `replaces` a model, need only fit in the whole budget, and not in
  // what is left of it.
  static absl::StatusOr<Upload> Begin(const Placement& placement, const Registration& registration,
                                      bool replaces = false);

  absl::Status Read(absl::string_view data) { return scatter_.Read(data); }

  // The first version, with its spare buffers ready if it will stay on the host. One that goes to a
  // GPU may have a single track, which stands for all.
  absl::StatusOr<Version> Finish() &&;

 private:
  Upload(const Placement& placement, const Registration& registration, Version received);

  absl::Status CheckSavedValues() const;

  Placement placement_;
  std::vector<Rule> rules_;
  size_t tracks_;
  bool saved_;
  Version received_;
  Claim room_;  // For what Finish allocates.
  ByteStreamScatter scatter_;
};

}  // namespace ema

#endif  // EMA_SERVER_CORE_INTAKE_UPLOAD_H_
