#include "server/rpc/handlers/delta_weights.h"

#include <optional>
#include <vector>

#include "common/protocol/wire/wire.h"

namespace ema {
namespace {

absl::Status Apply(const v1::Changes& changes, DeltaBase& delta_base) {
  std::vector<Patch> patches;
  for (const v1::Patch& patch : changes.patches()) {
    patches.push_back({patch.offset(), patch.unit(), patch.data()});
  }
  std::vector<std::pair<int64_t, Addition>> additions;
  for (const v1::Addition& addition : changes.additions()) {
    EMA_ASSIGN_OR_RETURN(const Dtype dtype, FromWire(addition.dtype()));
    additions.emplace_back(addition.tensor(), Addition{dtype,
                                                       std::as_bytes(std::span(addition.values())),
                                                       {addition.rows().data(),
                                                        static_cast<size_t>(addition.rows_size())},
                                                       addition.first()});
  }
  return delta_base.Change(patches, additions);
}

}  // namespace

absl::StatusOr<bool> ReceiveDelta(const Placement& placement, const Version& base,
                                  const std::shared_ptr<const Layout>& layout,
                                  const v1::PushHeader& header, Reader<v1::PushRequest> read,
                                  std::unique_ptr<DeltaBase>& delta_base) {
  const bool has_base = header.delta().has_base_step();
  const int64_t base_step = header.delta().base_step();
  if (!has_base || !delta_base || delta_base->step != base_step || !delta_base->Fits(*layout)) {
    const bool is_first = base_step == 0 && base.tracks[0].progress.step == 0 &&
                          base.layout->pushed == layout->pushed;
    if (has_base && !is_first) return false;
    delta_base.reset();
    EMA_ASSIGN_OR_RETURN(delta_base, DeltaBase::Create(*placement.host, layout));
    if (has_base) EMA_RETURN_IF_ERROR(delta_base->TakeFirstWeights(placement, base));
  }
  std::optional<uint64_t> checksum;
  for (v1::PushRequest message; read(message);) {
    if (checksum || !message.has_changes()) {
      return InvalidError("a delta takes changes alone, and ends with its checksum");
    }
    EMA_RETURN_IF_ERROR(Apply(message.changes(), *delta_base));
    if (message.changes().has_checksum()) checksum = message.changes().checksum();
  }
  if (!checksum) return InvalidError("the delta ended with no checksum");
  if (*checksum != Checksum(delta_base->flat())) return false;
  delta_base->step = header.step();
  return true;
}

}  // namespace ema
