// What a tracker registers with: its model's present weights, or averages that were saved.

#ifndef EMA_CLIENT_CPP_SESSION_INITIAL_STATE_H_
#define EMA_CLIENT_CPP_SESSION_INITIAL_STATE_H_

#include "absl/status/statusor.h"
#include "client/cpp/capture/tracked_model.h"
#include "client/cpp/connection/local_link.h"
#include "common/protocol/byte_stream.h"

namespace ema {

// What a registration sends.
struct InitialState {
  // Of one that is made from weights: the data of the tensors that pushes carry, by position.
  std::map<size_t, StreamedTensor> Pushed() const;

  Manifest manifest;
  std::vector<StreamedTensor> data;
  // With saved averages: the step and samples that they go on from, and each track's own.
  int64_t step = 0;
  int64_t samples = 0;
  std::vector<TrackProgress> tracks;
  std::vector<Mapping> memory;  // Holds the data that is not the caller's.
  std::string run_id;           // Empty leaves it to the daemon.
  std::string lineage;
  uint64_t call_id = 0;    // For Channel::GiveUp.
  int64_t go_back_to = 0;  // For a resume from a checkpoint of the daemon's, its step.
};

// Both results point into their arguments.
absl::StatusOr<InitialState> FromWeights(const TrackedModel& model);

// Each tensor keeps the rule that it was saved under. A track or a tensor that does not match
// `options` and `manifest` is an error.
absl::StatusOr<InitialState> FromSavedState(const TrackerState& state, const Manifest& manifest,
                                            const TrackerOptions& options, const Notify& notify);

// Goes on from `state` with the tensors of `model`. One that the state lacks, or has in another
// shape or kind of dtype, starts at its present value, as does one that is stored once.
absl::StatusOr<InitialState> FromChangedModel(const TrackerState& state, const TrackedModel& model,
                                              Dtype shadow);

// `manifest` has the version's rules. The step and the samples are left to the caller, as are
// the tracks that are unfinished.
absl::StatusOr<InitialState> FromKeptVersion(const KeptVersion& version, const Manifest& manifest,
                                             Dtype shadow);

}  // namespace ema

#endif  // EMA_CLIENT_CPP_SESSION_INITIAL_STATE_H_
