#include "server/core/run/lineage.h"

#include <xxhash.h>

#include <algorithm>
#include <limits>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "common/base/status.h"

namespace ema {
namespace {

constexpr int64_t kNoEnd = std::numeric_limits<int64_t>::max();
// Past this many loads, the entries of the oldest runs but the first are given up.
constexpr size_t kMostRuns = 1000;

}  // namespace

absl::StatusOr<Lineage> Lineage::Parse(absl::string_view text) {
  Lineage lineage;
  if (text.empty()) return lineage;
  for (const absl::string_view word : absl::StrSplit(text, ',')) {
    const size_t colon = word.find(':');
    Ancestor& run = lineage.runs_.emplace_back(Ancestor{0, kNoEnd});
    if (lineage.runs_.size() > kMostRuns || !absl::SimpleHexAtoi(word.substr(0, colon), &run.id) ||
        (colon != absl::string_view::npos &&
         !absl::SimpleAtoi(word.substr(colon + 1), &run.last_step))) {
      return InvalidError("the lineage is not one that a daemon gave");
    }
  }
  lineage.runs_.back().last_step = kNoEnd;
  return lineage;
}

std::string Lineage::Text() const {
  std::string text;
  for (const auto& [id, last_step] : runs_) {
    absl::StrAppend(&text, text.empty() ? "" : ",", absl::Hex(id, absl::kZeroPad16));
    if (last_step != kNoEnd) absl::StrAppend(&text, ":", last_step);
  }
  return text;
}

Lineage Lineage::Branch(int64_t step, absl::string_view run_id) const {
  Lineage branch = *this;
  for (Ancestor& run : branch.runs_) run.last_step = std::min(run.last_step, step);
  if (runs_.size() == kMostRuns) branch.runs_.erase(branch.runs_.begin() + 1);
  branch.runs_.push_back({XXH3_64bits(run_id.data(), run_id.size()), kNoEnd});
  return branch;
}

bool Lineage::Includes(const Lineage& other, int64_t step) const {
  return !other.empty() && std::ranges::any_of(runs_, [&](const Ancestor& run) {
    return run.id == other.runs_.back().id && step <= run.last_step;
  });
}

bool Lineage::IsRelatedTo(const Lineage& other) const {
  return !empty() && !other.empty() && runs_.front().id == other.runs_.front().id;
}

}  // namespace ema
