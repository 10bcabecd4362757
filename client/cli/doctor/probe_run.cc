#include "client/cli/doctor/probe_run.h"

#include <algorithm>
#include <memory>
#include <numeric>
#include <vector>

#include "absl/strings/strip.h"
#include "common/base/random_id.h"
#include "common/base/reason.h"
#include "common/base/status.h"

namespace ema {
namespace {

constexpr int64_t kElements = 1024;

struct OneTensor final : WeightSource {
  absl::StatusOr<bool> Refresh(std::vector<Weight>& weights) override {
    if (!weights.empty()) return false;
    Weight& weight = weights.emplace_back();
    weight.spec.name = "probe";
    weight.spec.dtype = Dtype::kFloat32;
    weight.spec.shape = {kElements};
    weight.data = reinterpret_cast<const std::byte*>(values.data());
    return true;
  }

  absl::StatusOr<std::vector<Stamp>> Stamps(const std::vector<size_t>& indices) override {
    return std::vector<Stamp>(indices.size());
  }

  std::vector<float> values = std::vector<float>(kElements);
};

absl::StatusOr<ModelStats> Run(const TrackerOptions& options) {
  const auto source = std::make_shared<OneTensor>();
  EMA_ASSIGN_OR_RETURN(const std::unique_ptr<Tracker> tracker, Tracker::Create(source, options));
  std::iota(source->values.begin(), source->values.end(), 1.0F);
  EMA_RETURN_IF_ERROR(tracker->Push());
  EMA_ASSIGN_OR_RETURN(const Snapshot snapshot, tracker->GetSnapshot(""));
  const auto* average = reinterpret_cast<const float*>(snapshot.tensors.at(0).data);
  if (!std::equal(source->values.begin(), source->values.end(), average,
                  [](float pushed, float half) { return half == pushed / 2; })) {
    return absl::DataLossError("the average that came back is wrong");
  }
  EMA_ASSIGN_OR_RETURN(const Client client, Client::Create(options.client));
  EMA_ASSIGN_OR_RETURN(ModelStats stats, client.Stats(options.name));
  EMA_RETURN_IF_ERROR(tracker->Close());
  return stats;
}

}  // namespace

absl::StatusOr<ModelStats> ProbeRun(const ClientOptions& client, Transport transport,
                                    const std::string& shadow_device) {
  const TrackerOptions options{.name = absl::StrCat("emactl-doctor-", absl::Hex(RandomId())),
                               .tracks = {{"default", {Constant{0.5}}}},
                               .client = client,
                               .transport = transport,
                               .shadow_device = shadow_device,
                               .on_notice = [](const Notice& /*notice*/) {},
                               .transient = true};
  absl::StatusOr<ModelStats> stats = Run(options);
  if (stats.ok()) return stats;
  // The model's name means nothing to the user.
  return Reworded(
      stats.status(), stats.status().code(),
      absl::StripPrefix(stats.status().message(), "model " + Quoted(options.name) + ": "));
}

}  // namespace ema
