#include "common/tensor/shards.h"

#include <algorithm>
#include <tuple>
#include <unordered_map>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "common/base/status.h"

namespace ema {
namespace {

// Far above any job, and low enough for a list of the ranks.
constexpr int kMostShards = 1 << 20;

const std::vector<int64_t>& WholeShape(const TensorSpec& tensor) {
  return tensor.part ? tensor.part->whole : tensor.shape;
}

bool IsFlat(const TensorSpec& tensor) { return tensor.part && tensor.part->flat; }

struct Axis {
  auto operator<=>(const Axis&) const = default;
  int64_t end() const { return start + extent; }

  int64_t start;
  int64_t extent;
  int64_t whole;
};

// At least one.
std::vector<Axis> AxesOf(const TensorSpec& tensor) {
  if (tensor.shape.empty()) return {{0, 1, 1}};
  if (IsFlat(tensor)) {
    return {{tensor.part->start[0], tensor.shape[0],
             TensorSpec{.shape = tensor.part->whole}.elements()}};
  }
  std::vector<Axis> axes;
  axes.reserve(tensor.shape.size());
  for (size_t i = 0; i < tensor.shape.size(); ++i) {
    axes.push_back(
        {tensor.part ? tensor.part->start[i] : 0, tensor.shape[i], WholeShape(tensor)[i]});
  }
  return axes;
}

bool Intersect(const std::vector<Axis>& a, const std::vector<Axis>& b) {
  return std::equal(a.begin(), a.end(), b.begin(), [](const Axis& x, const Axis& y) {
    return x.start < y.end() && y.start < x.end();
  });
}

// A tensor that is not empty, as rows of bytes that are also in a row in the whole.
class Rows {
 public:
  explicit Rows(const TensorSpec& tensor) : outer_(AxesOf(tensor)) {
    row = {0, tensor.element_size(), tensor.element_size()};
    for (; !outer_.empty() && row.extent == row.whole; outer_.pop_back()) {
      const Axis& axis = outer_.back();
      row = {axis.start * row.whole, axis.extent * row.whole, axis.whole * row.whole};
    }
  }

  // The place in the whole of one of its own bytes.
  int64_t InWhole(int64_t byte) const {
    int64_t place = row.start + byte % row.extent;
    int64_t stride = row.whole;
    byte /= row.extent;
    for (auto axis = outer_.rbegin(); axis != outer_.rend(); ++axis) {
      place += (axis->start + byte % axis->extent) * stride;
      byte /= axis->extent;
      stride *= axis->whole;
    }
    return place;
  }

  // Where its share of a row of the whole begins, if it has one.
  std::optional<int64_t> OfRow(int64_t index) const {
    int64_t place = 0;
    int64_t stride = row.extent;
    for (auto axis = outer_.rbegin(); axis != outer_.rend(); ++axis) {
      const int64_t at = index % axis->whole - axis->start;
      if (at < 0 || at >= axis->extent) return std::nullopt;
      place += at * stride;
      index /= axis->whole;
      stride *= axis->extent;
    }
    return place;
  }

  Axis row{};

 private:
  std::vector<Axis> outer_;
};

// Also drops the tiles that repeat another.
absl::Status CheckTiles(std::span<const Manifest> shards, Tiled& whole) {
  const auto spec = [&](const Tiled::Tile& tile) -> const TensorSpec& {
    return shards[tile.rank][tile.tensor];
  };
  const auto text = [&](const Tiled::Tile& tile) {
    return absl::StrCat("rank ", tile.rank, " has ", PartText(spec(tile)));
  };
  std::vector<std::pair<std::vector<Axis>, Tiled::Tile>> boxes;
  for (const Tiled::Tile& tile : whole.tiles) {
    if (IsFlat(spec(tile)) != IsFlat(spec(whole.tiles[0]))) {
      return MismatchError(text(whole.tiles[0]), ", and ", text(tile));
    }
    boxes.emplace_back(AxesOf(spec(tile)), tile);
  }
  std::sort(boxes.begin(), boxes.end(), [](const auto& a, const auto& b) {
    return std::tie(a.first, a.second.rank) < std::tie(b.first, b.second.rank);
  });
  const auto same = [](const auto& a, const auto& b) { return a.first == b.first; };
  boxes.erase(std::unique(boxes.begin(), boxes.end(), same), boxes.end());

  whole.tiles.clear();
  int64_t covered = 0;
  for (auto box = boxes.begin(); box != boxes.end(); ++box) {
    for (auto next = box + 1; next != boxes.end() && next->first[0].start < box->first[0].end();
         ++next) {
      if (!Intersect(box->first, next->first)) continue;
      return MismatchError("its parts overlap: ", text(box->second), ", and ", text(next->second));
    }
    covered += spec(box->second).elements();
    whole.tiles.push_back(box->second);
  }
  if (covered == whole.spec.elements()) return absl::OkStatus();
  return MismatchError("its parts cover ", covered, " of the ", whole.spec.elements(),
                       " elements of shape ", ShapeText(whole.spec.shape));
}

}  // namespace

ShardName ShardName::Parse(const std::string& text) {
  const size_t open = text.rfind('[');
  const size_t slash = text.rfind('/');
  ShardName name{text.substr(0, open)};
  const bool is_shard =
      open != std::string::npos && open > 0 && slash != std::string::npos && slash > open &&
      absl::SimpleAtoi(text.substr(open + 1, slash - open - 1), &name.rank) &&
      absl::SimpleAtoi(text.substr(slash + 1, text.size() - slash - 2), &name.count) &&
      name.rank >= 0 && name.rank < name.count && name.count <= kMostShards && name.Text() == text;
  return is_shard ? name : ShardName{text};
}

std::string ShardName::Text() const {
  return count == 1 ? model : absl::StrCat(model, "[", rank, "/", count, "]");
}

std::string RanksText(const std::vector<int>& ranks) {
  const size_t named = std::min<size_t>(ranks.size(), 8);
  return absl::StrCat(
      ranks.size() == 1 ? "rank " : "ranks ", absl::StrJoin(std::span(ranks).first(named), ", "),
      named < ranks.size() ? absl::StrCat(" and ", ranks.size() - named, " more") : "");
}

absl::StatusOr<std::vector<Tiled>> Tile(std::span<const Manifest> shards) {
  std::vector<Tiled> tensors;
  std::unordered_map<std::string, size_t> known;
  // Empty parts come last, since they cannot tell whether they are tied.
  for (const bool empty : {false, true}) {
    for (size_t rank = 0; rank < shards.size(); ++rank) {
      for (size_t i = 0; i < shards[rank].size(); ++i) {
        const TensorSpec& part = shards[rank][i];
        if ((part.part && part.elements() == 0) != empty) continue;
        TensorSpec spec = part;
        spec.shape = WholeShape(part);
        spec.part.reset();
        if (!known.contains(part.name)) {
          for (const std::string& name : part.names()) known.emplace(name, tensors.size());
          tensors.push_back({spec});
        }
        Tiled& whole = tensors[known[part.name]];
        if (spec.rule == Rule::kIgnore && whole.spec.rule == Rule::kIgnore) continue;
        if (spec.rule == Rule::kIgnore || whole.spec.rule == Rule::kIgnore ||
            !CheckSameType(spec, whole.spec).ok()) {
          return MismatchError(TensorText(part.name), " is not on rank ", rank,
                               " what it is on the others, in shape, dtype or rule");
        }
        if (part.elements() > 0) whole.tiles.push_back({rank, i});
      }
    }
  }
  for (Tiled& whole : tensors) {
    if (whole.spec.rule == Rule::kIgnore) continue;
    EMA_RETURN_IF_ERROR(WithContext(CheckTiles(shards, whole), TensorText(whole.spec.name)));
  }
  return tensors;
}

bool MayOverlap(const TensorSpec& a, const TensorSpec& b) {
  if (a.elements() == 0 || b.elements() == 0) return false;
  if (IsFlat(a) == IsFlat(b)) return Intersect(AxesOf(a), AxesOf(b));
  return Rows(a).InWhole(0) <= Rows(b).InWhole(b.bytes() - 1) &&
         Rows(b).InWhole(0) <= Rows(a).InWhole(a.bytes() - 1);
}

absl::Status ForEachOverlap(
    const TensorSpec& from, const TensorSpec& to, int64_t offset, absl::string_view bytes,
    absl::FunctionRef<absl::Status(int64_t offset, absl::string_view bytes)> found) {
  if (to.elements() == 0) return absl::OkStatus();
  const Rows source(from);
  const Rows target(to);
  while (!bytes.empty()) {
    // Up to the end of a row of either.
    const int64_t place = source.InWhole(offset);
    const int64_t column = place % target.row.whole;
    const auto count = std::min<int64_t>({std::ssize(bytes), target.row.whole - column,
                                          source.row.extent - offset % source.row.extent});
    const int64_t first = std::max(column, target.row.start);
    const int64_t end = std::min(column + count, target.row.end());
    const std::optional<int64_t> row = target.OfRow(place / target.row.whole);
    if (row && first < end) {
      EMA_RETURN_IF_ERROR(
          found(*row + first - target.row.start, bytes.substr(first - column, end - first)));
    }
    offset += count;
    bytes.remove_prefix(count);
  }
  return absl::OkStatus();
}

}  // namespace ema
