// Brings a model's mirror up to the step of a push that is a delta.

#ifndef EMA_SERVER_RPC_HANDLERS_DELTA_WEIGHTS_H_
#define EMA_SERVER_RPC_HANDLERS_DELTA_WEIGHTS_H_

#include <memory>

#include "server/core/intake/mirror.h"
#include "server/core/model/model.h"
#include "server/rpc/handlers/handlers.h"

namespace ema {

// Has the model's mirror for as long as it lives.
class DeltaWeights {
 public:
  // `model` outlives it.
  explicit DeltaWeights(Model& model) : model_(model), mirror_(model.TakeMirror()) {}
  DeltaWeights(const DeltaWeights&) = delete;
  DeltaWeights& operator=(const DeltaWeights&) = delete;
  ~DeltaWeights() { model_.KeepMirror(std::move(mirror_)); }

  // Reads the rest of the stream. False if the base is not here, or the checksum is another.
  // `layout` is that of `base`, with the push's rule changes made.
  absl::StatusOr<bool> Receive(const Version& base, const std::shared_ptr<const Layout>& layout,
                               const v1::PushHeader& header, Reader<v1::PushRequest> read);

  // After Receive has returned true.
  std::vector<WeightsPart> Parts() const { return mirror_->Parts(); }

 private:
  absl::Status Apply(const v1::Changes& changes);

  Model& model_;
  std::unique_ptr<Mirror> mirror_;
};

}  // namespace ema

#endif  // EMA_SERVER_RPC_HANDLERS_DELTA_WEIGHTS_H_
