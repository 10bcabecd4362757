// The input is read twice: as patches from a stranger, and as the weights of successive steps.

#include <algorithm>

#include "common/protocol/delta.h"
#include "tests/fuzz/fuzz.h"

namespace ema {
namespace {

// The sanitizer sees a write past the end.
void ApplyAnyPatches(const std::vector<Record>& records) {
  std::vector<std::byte> flat(1021);
  for (const Record& record : records) {
    const Patch patch{uint64_t{record.kind} / 16 * 70, record.kind % 16U, record.bytes};
    const absl::Status status = ValidatePatch(patch, flat.size());
    RequireClear(status);
    if (status.ok()) ApplyPatch(patch, flat.data());
  }
}

// Each record is written over the weights somewhere, and makes a step.
void FollowSteps(const std::vector<Record>& records) {
  constexpr int64_t kElements = 21;
  std::vector<std::byte> weights(1024);
  std::vector<StreamedTensor> tensors;
  const std::byte* next = weights.data();
  for (const int64_t size : {1, 2, 2, 8, 3, 4, 4, 16}) {
    tensors.push_back({{std::exchange(next, next + kElements * size), size}, kElements});
  }
  DeltaEncoder encoder;
  std::vector<std::byte> delta_base;
  for (const Record& record : records) {
    std::ranges::copy(std::as_bytes(std::span(record.bytes)), weights.begin() + 3 * record.kind);
    if (!encoder.Absorb(tensors)) delta_base.resize(encoder.flat().size());
    for (const Patch& patch : encoder.Changes()) {
      Require(ValidatePatch(patch, delta_base.size()).ok(), "its own patches are valid");
      ApplyPatch(patch, delta_base.data());
    }
    DeltaEncoder fresh;
    fresh.Absorb(tensors);
    Require(std::ranges::equal(delta_base, fresh.flat()), "the delta_base has the weights");
  }
}

}  // namespace
}  // namespace ema

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::vector<ema::Record> records = ema::RecordsOf(data, size);
  ema::ApplyAnyPatches(records);
  ema::FollowSteps(records);
  return 0;
}
