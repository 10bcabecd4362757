#include "common/protocol/delta.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <optional>

#include "common/base/hash.h"
#include "common/base/status.h"
#include "common/tensor/tensor.h"

namespace ema {
namespace {

// What takes one encoding. It stays in the cache between the comparison and the copy.
constexpr int64_t kChunkBytes = int64_t{64} << 10;
constexpr int64_t kLargestAlignment = 8;

void PutNumber(uint64_t number, std::string& out) {
  for (; number >= 0x80; number >>= 7) out.push_back(static_cast<char>(number | 0x80));
  out.push_back(static_cast<char>(number));
}

std::optional<uint64_t> TakeNumber(absl::string_view& in) {
  uint64_t number = 0;
  for (int shift = 0; shift < 63 && !in.empty(); shift += 7) {
    const auto byte = static_cast<uint8_t>(in.front());
    in.remove_prefix(1);
    number |= uint64_t{byte & 0x7FU} << shift;
    if (byte < 0x80) return number;
  }
  return std::nullopt;
}

// Calls `run` with each one's place and bytes. False if one is malformed or passes `size`.
bool ForEachRun(const Patch& patch, uint64_t size, auto run) {
  uint64_t at = patch.offset;
  for (absl::string_view in = patch.data; !in.empty();) {
    const std::optional<uint64_t> head = TakeNumber(in);
    const std::optional<uint64_t> count = head && (*head & 1) != 0 ? TakeNumber(in) : 1;
    if (!head || !count) return false;
    const int shift = std::countr_zero(patch.unit);
    const uint64_t room = (size - at) >> shift;
    const uint64_t skipped = *head >> 1;
    if (skipped > room || *count > room - skipped || *count > in.size() >> shift) return false;
    at += skipped << shift;
    run(at, in.substr(0, *count << shift));
    at += *count << shift;
    in.remove_prefix(*count << shift);
  }
  return true;
}

template <class Word>
Word Load(const std::byte* from) {
  Word word;
  std::memcpy(&word, from, sizeof(word));
  return word;
}

int64_t FirstDifference(const std::byte* a, const std::byte* b, int64_t at, int64_t size) {
  for (; at + 8 <= size; at += 8) {
    const uint64_t bits = Load<uint64_t>(a + at) ^ Load<uint64_t>(b + at);
    if (bits != 0) return at + std::countr_zero(bits) / 8;
  }
  while (at < size && a[at] == b[at]) ++at;
  return at;
}

// Copies the words that differ into `base`, and lists them in `runs`. The first run is counted from
// `end`, which is at or before `base`. Returns the last one's end, unless the list is too long to
// be of use.
template <class Word>
std::optional<int64_t> EncodeRuns(const std::byte* now, std::byte* base, int64_t size, int64_t end,
                                  std::string& runs) {
  constexpr int64_t kUnit = sizeof(Word);
  for (int64_t at = 0; (at = FirstDifference(now, base, at, size)) < size;) {
    const int64_t first = at - at % kUnit;
    at = first + kUnit;
    while (at < size && Load<Word>(now + at) != Load<Word>(base + at)) at += kUnit;
    const int64_t count = (at - first) / kUnit;
    PutNumber(2 * ((first - end) / kUnit) + (count > 1 ? 1 : 0), runs);
    if (count > 1) PutNumber(count, runs);
    if (std::ssize(runs) + at - first >= size) return std::nullopt;
    // From the copy, so that both sides agree even if the weights are being written.
    std::memcpy(base + first, now + first, at - first);
    runs.append(reinterpret_cast<const char*>(base + first), at - first);
    end = at;
  }
  return end;
}

// By the logarithm of the unit.
constexpr std::array kEncoders = {EncodeRuns<uint8_t>, EncodeRuns<uint16_t>, EncodeRuns<uint32_t>,
                                  EncodeRuns<uint64_t>};

}  // namespace

int64_t FlatAlignment(int64_t element_size) {
  return std::min(element_size & -element_size, kLargestAlignment);
}

uint64_t Checksum(std::span<const std::byte> bytes) {
  return XXH3_64bits(bytes.data(), bytes.size());
}

absl::Status ValidatePatch(const Patch& patch, uint64_t size) {
  if (patch.unit > kLargestAlignment || std::popcount(patch.unit) > 1) {
    return InvalidError("a patch's unit is 0, 1, 2, 4 or 8 bytes, not ", patch.unit);
  }
  const auto look = [](uint64_t /*at*/, absl::string_view /*bytes*/) {};
  if (patch.offset <= size && (patch.unit == 0 ? patch.data.size() <= size - patch.offset
                                               : ForEachRun(patch, size, look))) {
    return absl::OkStatus();
  }
  return InvalidError("the patch at byte ", patch.offset, " is cut short, or reaches past the ",
                      size, " bytes of the weights");
}

void ApplyPatch(const Patch& patch, std::byte* flat) {
  const auto write = [flat](uint64_t at, absl::string_view bytes) {
    std::copy_n(reinterpret_cast<const std::byte*>(bytes.data()), bytes.size(), flat + at);
  };
  if (patch.unit == 0) return write(patch.offset, patch.data);
  ForEachRun(patch, UINT64_MAX, write);
}

bool DeltaEncoder::Absorb(std::span<const StreamedTensor> tensors) {
  int64_t end = 0;
  for (const auto& [view, elements] : tensors) {
    end = RoundUp(end, FlatAlignment(view.element_size)) + elements * view.element_size;
  }
  const bool continues = end == std::ssize(flat_);
  if (!continues) flat_.assign(end, std::byte{0});
  pieces_.clear();

  end = 0;
  std::vector<std::byte> gathered(kChunkBytes);
  for (const auto& [view, elements] : tensors) {
    const int64_t size = view.element_size;
    end = RoundUp(end, FlatAlignment(size));
    for (int64_t first = 0; first < elements; first += kChunkBytes / size) {
      const int64_t count = std::min(kChunkBytes / size, elements - first);
      if (!view.strides.empty()) Gather(view, first, count, gathered.data());
      AbsorbChunk(end, view.strides.empty() ? view.data + first * size : gathered.data(),
                  count * size, FlatAlignment(size));
      end += count * size;
    }
  }
  return continues;
}

// A chunk joins the piece before it where it can, so that small tensors need no patch each.
void DeltaEncoder::AbsorbChunk(int64_t offset, const std::byte* now, int64_t size, int64_t unit) {
  std::byte* base = flat_.data() + offset;
  if (std::memcmp(now, base, size) == 0) return;
  Piece* last = pieces_.empty() ? nullptr : &pieces_.back();
  const bool joins_runs =
      last != nullptr && last->unit == unit && std::ssize(last->runs) < kMessageBytes;
  runs_.clear();
  const std::optional<int64_t> end = kEncoders[std::countr_zero(static_cast<uint64_t>(unit))](
      now, base, size, joins_runs ? last->end - offset : 0, runs_);
  if (end) {
    if (!joins_runs) last = &pieces_.emplace_back(Piece{offset, 0, unit});
    last->runs += runs_;
    last->end = offset + *end;
    return;
  }
  std::memcpy(base, now, size);
  if (last == nullptr || last->unit != 0 || offset - last->end >= kLargestAlignment ||
      last->end - last->offset >= kMessageBytes) {
    last = &pieces_.emplace_back(Piece{offset, 0, 0});
  }
  last->end = offset + size;
}

Patch DeltaEncoder::Plain(int64_t offset, int64_t end) const {
  return {
      static_cast<uint64_t>(offset),
      0,
      {reinterpret_cast<const char*>(flat_.data() + offset), static_cast<size_t>(end - offset)}};
}

std::vector<Patch> DeltaEncoder::Changes() const {
  std::vector<Patch> patches;
  patches.reserve(pieces_.size());
  for (const auto& [offset, end, unit, runs] : pieces_) {
    patches.push_back(
        unit == 0 ? Plain(offset, end)
                  : Patch{static_cast<uint64_t>(offset), static_cast<uint32_t>(unit), runs});
  }
  return patches;
}

std::vector<Patch> DeltaEncoder::Whole() const {
  std::vector<Patch> patches;
  for (int64_t offset = 0; offset < std::ssize(flat_); offset += kMessageBytes) {
    patches.push_back(Plain(offset, std::min<int64_t>(offset + kMessageBytes, std::ssize(flat_))));
  }
  return patches;
}

}  // namespace ema
