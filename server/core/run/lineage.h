// Which steps of which runs lead up to a run. Loading a state begins a run, and its lineage is what
// lets it go on with the archive of the run that saved the state, and with no other.

#ifndef EMA_SERVER_CORE_RUN_LINEAGE_H_
#define EMA_SERVER_CORE_RUN_LINEAGE_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace ema {

class Lineage {
 public:
  // Takes what Text gave. The empty text has no runs.
  static absl::StatusOr<Lineage> Parse(absl::string_view text);
  std::string Text() const;

  bool empty() const { return runs_.empty(); }

  // That of a new run, which goes on from `step` of this one.
  Lineage Branch(int64_t step, absl::string_view run_id) const;

  // Whether `step` of the run of `other` is one of those that lead up to this run, or its own.
  bool Includes(const Lineage& other, int64_t step) const;
  // Whether both go back to the same first run.
  bool IsRelatedTo(const Lineage& other) const;

 private:
  struct Ancestor {
    uint64_t id;  // A hash.
    int64_t last_step;
  };

  std::vector<Ancestor> runs_;  // The oldest first. The last has no end.
};

}  // namespace ema

#endif  // EMA_SERVER_CORE_RUN_LINEAGE_H_
