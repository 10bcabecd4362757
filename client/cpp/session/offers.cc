#include "client/cpp/session/offers.h"

#include "common/base/status.h"
#include "common/protocol/wire/wire.h"
#include "ema/v1/service.pb.h"

namespace ema {
namespace {

absl::Status OfferWeights(const Transports& transports, const PushedWeights& weights,
                          bool is_finite, v1::SharedWeights& shared, const Patience& patience) {
  const Slot& slot = *weights.loan.slot();
  std::vector regions(weights.plan->lent_regions.begin(), weights.plan->lent_regions.end());
  regions.push_back(slot.region);
  if (slot.aside) regions.push_back(slot.aside->region);
  for (const auto& [ordinal, part] : slot.gpus) {
    if (part.region) regions.push_back(part.region);
  }
  EMA_RETURN_IF_ERROR(transports.link()->Offer(regions, transports.shadow_gpu(), patience));

  shared.set_connection_id(transports.link()->id());
  for (const CapturePlan::Place& place : weights.plan->places) {
    const Staging& on_host = place.is_aside ? *slot.aside : slot;
    const SharedRegion& staging =
        place.gpu == kOnHost ? *on_host.region : *slot.gpus.at(place.gpu).region;
    v1::TensorLocation& location = *shared.add_tensors();
    location.set_region_id(place.region_id == 0 ? staging.id : place.region_id);
    location.set_offset(place.offset);
    location.mutable_strides()->Add(place.strides.begin(), place.strides.end());
    location.set_checked(is_finite && place.is_checked);
  }
  return absl::OkStatus();
}

absl::Status OfferCast(const Transports& transports, const Cast& cast, v1::Cast& message,
                       const Patience& patience) {
  message.set_track(cast.track());
  message.set_region_id(cast.slot().region->id);
  for (size_t i = 0; i < cast.tensors().size(); ++i) {
    const CastTensor& wanted = cast.tensors()[i];
    v1::Cast::Tensor& tensor = *message.add_tensors();
    tensor.set_tensor(wanted.position);
    if (CanAverage(wanted.dtype)) tensor.set_dtype(ToWire(wanted.dtype));
    tensor.set_offset(cast.offset(i));
  }
  return transports.link()->Offer({cast.slot().region}, "", patience);
}

}  // namespace

absl::Status OfferPush(const Transports& transports, const PushJob& job, v1::SharedWeights& shared,
                       const Patience& patience) {
  shared.mutable_commit()->set_region_id(job.loan.slot()->region->id);
  shared.mutable_commit()->set_ticket(job.loan.ticket());
  shared.set_confirmed(job.loan.is_confirmed());
  for (const std::shared_ptr<Cast>& cast : job.casts) {
    if (cast->is_spoilt()) continue;
    EMA_RETURN_IF_ERROR(OfferCast(transports, *cast, *shared.add_casts(), patience));
  }
  return OfferWeights(transports, job, job.is_finite, shared, patience);
}

absl::StatusOr<std::vector<std::shared_ptr<const SharedRegion>>> OfferUnfinishedStep(
    const Transports& transports, const KeptVersion& version, const PushedWeights& weights,
    v1::UnfinishedStep& step, const Patience& patience) {
  std::vector<std::shared_ptr<const SharedRegion>> buffers;
  for (uint32_t i = 0; i < version.places.size(); ++i) {
    const auto& [offset, rate] = version.places[i];
    if (!rate) continue;
    EMA_ASSIGN_OR_RETURN(buffers.emplace_back(), SharedRegion::Of(version.buffers[i + 1]));
    v1::UnfinishedStep::Track& track = *step.add_tracks();
    track.set_track(i);
    track.set_region_id(buffers.back()->id);
    track.set_offset(offset);
    track.set_rate(*rate);
  }
  EMA_RETURN_IF_ERROR(transports.link()->Offer(buffers, "", patience));
  EMA_RETURN_IF_ERROR(
      OfferWeights(transports, weights, /*is_finite=*/false, *step.mutable_weights(), patience));
  return buffers;
}

absl::Status OfferBlocks(const Transports& transports, const std::vector<KeptBlock>& blocks,
                         v1::Recovery& recovery,
                         std::vector<std::shared_ptr<const SharedRegion>>& buffers,
                         const Patience& patience) {
  for (const KeptBlock& block : blocks) {
    v1::KeptBlock& message = *recovery.add_blocks();
    *message.mutable_progress() = ToWire(block.progress);
    message.set_offset(block.offset);
    message.set_rules(block.rules);
    EMA_ASSIGN_OR_RETURN(buffers.emplace_back(), SharedRegion::Of(block.constants));
    message.set_constants_region_id(buffers.back()->id);
    EMA_ASSIGN_OR_RETURN(buffers.emplace_back(), SharedRegion::Of(block.track));
    message.set_track_region_id(buffers.back()->id);
  }
  return blocks.empty() ? absl::OkStatus() : transports.link()->Offer(buffers, "", patience);
}

}  // namespace ema
