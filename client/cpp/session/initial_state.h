// What a tracker registers with: its model's present weights, or averages that were saved.

#ifndef EMA_CLIENT_CPP_SESSION_INITIAL_STATE_H_
#define EMA_CLIENT_CPP_SESSION_INITIAL_STATE_H_

#include "absl/status/statusor.h"
#include "client/cpp/capture/gpu_copier.h"
#include "client/cpp/capture/tracked_model.h"
#include "client/cpp/session/session.h"

namespace ema {

// Both results point into their arguments.
absl::StatusOr<InitialState> FromWeights(const TrackedModel& model, GpuCopier& copier);

// Each tensor keeps the rule that it was saved under. A track or a tensor that does not match
// `options` and `manifest` is an error.
absl::StatusOr<InitialState> FromSavedState(const TrackerState& state, const Manifest& manifest,
                                            const TrackerOptions& options, const Notify& notify);

// Goes on from `state` with the tensors of `model`. One that the state lacks, or has in another
// shape or kind of dtype, starts at its present value, as does one that is stored once.
absl::StatusOr<InitialState> FromChangedModel(const TrackerState& state, const TrackedModel& model,
                                              Dtype shadow);

// `manifest` has the version's rules. The step and the samples are left to the caller.
absl::StatusOr<InitialState> FromKeptVersion(const KeptVersion& version, const Manifest& manifest,
                                             Dtype shadow);

}  // namespace ema

#endif  // EMA_CLIENT_CPP_SESSION_INITIAL_STATE_H_
