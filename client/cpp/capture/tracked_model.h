// A source's weights, held against the manifest that was registered for them.

#ifndef EMA_CLIENT_CPP_CAPTURE_TRACKED_MODEL_H_
#define EMA_CLIENT_CPP_CAPTURE_TRACKED_MODEL_H_

#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "common/tensor/strided.h"
#include "ema/tracker.h"

namespace ema {

using Notify = std::function<void(Notice::Kind, const std::string&)>;

// Tensors are named by their position in the manifest. For one thread.
class TrackedModel {
 public:
  // Builds the manifest: ties, and a rule for each tensor.
  static absl::StatusOr<TrackedModel> Create(std::shared_ptr<WeightSource> source,
                                             RuleOptions options, Notify notify);

  // With the rules that the next push asks for.
  const Manifest& manifest() const { return manifest_; }
  const std::vector<std::pair<size_t, Rule>>& rule_changes() const { return rule_changes_; }

  // Takes over the rules that the daemon has, with the weights as they are now.
  void AdoptRules(const std::vector<Rule>& rules);

  // Looks at the source again. It is an error if a name, shape, dtype or tie is not as registered.
  absl::Status Refresh();

  // A model of the weights that the last Refresh saw, whether or not they were as registered.
  absl::StatusOr<TrackedModel> Rebuilt() const;
  // Takes over such a model's manifest. A Refresh comes next.
  void Replace(Manifest manifest);

  // Rises whenever an address, a stride or a rule has changed.
  uint64_t generation() const { return generation_; }

  // The GPUs that tensors which are not ignored were last seen on.
  const std::set<int>& gpus() const { return gpus_; }
  absl::StatusOr<void*> CurrentStream(int gpu) const { return source_->CurrentStream(gpu); }

  // These are for tensors that are not ignored, and hold from one Refresh that succeeds to the
  // next.
  const Weight& weight(size_t tensor) const { return weights_[sources_[tensor]]; }
  StridedView View(size_t tensor) const;
  // The bytes from its first element to the end of its last. Nothing if a stride is negative, which
  // none on a GPU is.
  std::optional<int64_t> Extent(size_t tensor) const;
  absl::StatusOr<std::shared_ptr<const void>> KeepAllocated(
      const std::vector<size_t>& tensors) const {
    return source_->Hold(SourceIndices(tensors));
  }
  absl::StatusOr<std::vector<Stamp>> Stamps(const std::vector<size_t>& tensors) const;
  // Call it before reading these tensors.
  absl::Status PrepareToRead(const std::vector<size_t>& tensors) const;
  absl::Status MoveToShared(const std::vector<size_t>& tensors, WeightSource::Allocate allocate) {
    return source_->MoveToShared(SourceIndices(tensors), allocate);
  }
  absl::Status MoveBack() { return source_->MoveBack(); }

 private:
  TrackedModel(std::shared_ptr<WeightSource> source, RuleOptions options, Notify notify);

  Rule RuleFor(const Weight& weight) const;
  absl::Status BuildManifest();
  absl::Status MatchManifest();
  void UpdateRules();
  std::vector<size_t> SourceIndices(const std::vector<size_t>& tensors) const;

  std::shared_ptr<WeightSource> source_;
  RuleOptions options_;
  Notify notify_;
  std::vector<Weight> weights_;
  bool matched_ = false;
  bool any_mirrored_ = false;
  std::set<int> gpus_;
  uint64_t generation_ = 0;

  Manifest manifest_;
  std::vector<size_t> sources_;  // For each tensor, its position in `weights_`.
  std::vector<Rule> wanted_;     // For each tensor, the rule that the options now give it.
  std::vector<std::pair<size_t, Rule>> rule_changes_;
  bool warned_of_thaw_ = false;
};

// Of the tensors that either tracks: those that the other lacks, or has in another form.
std::vector<std::string> NamesThatDiffer(const Manifest& before, const Manifest& after);

}  // namespace ema

#endif  // EMA_CLIENT_CPP_CAPTURE_TRACKED_MODEL_H_
