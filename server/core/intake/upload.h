// Builds a model's first version from the bytes that a trainer sends.

#ifndef EMA_SERVER_CORE_INTAKE_UPLOAD_H_
#define EMA_SERVER_CORE_INTAKE_UPLOAD_H_

#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "common/protocol/byte_stream.h"
#include "server/core/run/registration.h"
#include "server/core/shadow/update.h"

namespace ema {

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

  const Layout& layout() const { return *received_.layout; }
  // Makes one of the registration's unfinished tracks, from the buffer of `size` bytes that a
  // daemon has left it in.
  absl::Status Complete(size_t track, const SlidingTrack& cut_short, int64_t size,
                        std::span<const WeightsPart> weights);

  // The first version, with any spare buffers ready. One that goes to a GPU may have a single
  // track, which stands for all.
  absl::StatusOr<Version> Finish() &&;

 private:
  Upload(const Placement& placement, const Registration& registration, Version received);

  absl::Status CheckSavedValues() const;
  // Turns the weights into averages where they lie.
  absl::StatusOr<Version> Widen() const;

  Placement placement_;
  std::vector<Rule> rules_;
  size_t tracks_;
  bool saved_;
  bool widens_ = false;
  Version received_;
  Claim room_;  // For what Finish allocates.
  ByteStreamScatter scatter_;
};

}  // namespace ema

#endif  // EMA_SERVER_CORE_INTAKE_UPLOAD_H_
