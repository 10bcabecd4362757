#include "server/compute/cuda/transfers.h"

#include <algorithm>
#include <array>
#include <vector>

#include "common/base/status.h"
#include "common/tensor/tensor.h"

namespace ema {
namespace {

// A range of one item's elements, and its place in the scratch.
struct Piece {
  size_t item;
  int64_t first;
  int64_t count;
  int64_t place;
};

using Round = std::vector<Piece>;

// Cuts items into rounds that each fit in the scratch. Cuts keep both sides aligned.
class Rounds {
 public:
  void Add(size_t item, int64_t elements, int64_t element_size) {
    for (int64_t first = 0; first < elements;) {
      const int64_t room = (Launcher::kScratchBytes - used_) / element_size;
      const int64_t count = std::min(elements - first, room - room % kTensorAlignment);
      if (count == 0) {
        rounds_.emplace_back();
        used_ = 0;
        continue;
      }
      rounds_.back().push_back({item, first, count, used_});
      used_ += RoundUp(count * element_size, kTensorAlignment);
      first += count;
    }
  }

  const std::vector<Round>& all() const { return rounds_; }

 private:
  std::vector<Round> rounds_;
  int64_t used_ = Launcher::kScratchBytes;
};

}  // namespace

absl::Status BlendFromHost(Launcher& launcher, void* blend, std::span<const BlendInput> inputs,
                           std::span<const gpu_kernel::Track> tracks, Dtype shadow,
                           absl::FunctionRef<void(const Launcher::Outcome&)> after_round) {
  Rounds rounds;
  for (size_t i = 0; i < inputs.size(); ++i) {
    rounds.Add(i, inputs[i].elements, inputs[i].weights.element_size);
  }
  std::vector<std::byte> gathered;
  for (const Round& round : rounds.all()) {
    WorkTable table;
    for (const Piece& piece : round) {
      BlendInput part = inputs[piece.item];
      const int64_t size = part.weights.element_size;
      const std::byte* host = part.weights.data + piece.first * size;
      if (!part.weights.strides.empty()) {
        gathered.resize(Launcher::kScratchBytes);
        Gather(part.weights, piece.first, piece.count, &gathered[piece.place]);
        host = &gathered[piece.place];
      }
      std::byte* place = launcher.scratch() + piece.place;
      EMA_RETURN_IF_ERROR(launcher.ToGpu(place, host, piece.count * size));
      part.weights = {place, size};
      part.elements = piece.count;
      part.offset += piece.first * part.StoredSize(shadow);
      table.AddBlend(part, shadow, piece.item);
    }
    EMA_ASSIGN_OR_RETURN(const Launcher::Outcome outcome, launcher.Run({blend}, table, tracks));
    after_round(outcome);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::optional<size_t>> CopyToHost(Launcher& launcher, void* convert,
                                                 std::span<const Conversion> copies) {
  Rounds rounds;
  for (size_t i = 0; i < copies.size(); ++i) {
    const Conversion& copy = copies[i];
    if (copy.from_dtype != copy.to_dtype) {
      rounds.Add(i, copy.elements, DtypeSize(copy.to_dtype));
    } else {
      EMA_RETURN_IF_ERROR(
          launcher.ToHost(copy.to, copy.from, copy.elements * DtypeSize(copy.to_dtype)));
    }
  }
  const std::array<gpu_kernel::Track, 1> scratch = {{{launcher.scratch()}}};
  for (const Round& round : rounds.all()) {
    WorkTable table;
    for (const Piece& piece : round) {
      const Conversion& copy = copies[piece.item];
      table.AddCast(copy.from + piece.first * DtypeSize(copy.from_dtype), copy.from_dtype,
                    piece.place, copy.to_dtype, piece.count, piece.item);
    }
    EMA_ASSIGN_OR_RETURN(const Launcher::Outcome outcome, launcher.Run({convert}, table, scratch));
    if (outcome.fault) return outcome.fault;
    for (const Piece& piece : round) {
      const Conversion& copy = copies[piece.item];
      const int64_t size = DtypeSize(copy.to_dtype);
      EMA_RETURN_IF_ERROR(launcher.ToHost(copy.to + piece.first * size,
                                          launcher.scratch() + piece.place, piece.count * size));
    }
  }
  EMA_RETURN_IF_ERROR(launcher.Wait());
  return std::nullopt;
}

}  // namespace ema
