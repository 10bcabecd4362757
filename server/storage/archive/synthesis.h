// Makes averages of any width from a run's archive: which entries go in, and with what weights.

#ifndef EMA_SERVER_STORAGE_ARCHIVE_SYNTHESIS_H_
#define EMA_SERVER_STORAGE_ARCHIVE_SYNTHESIS_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/storage/archive/archive_folder.h"
#include "server/storage/archive/mixer.h"

namespace ema {

// As ema.v1.SynthesizeRequest.
struct SynthesisRequest {
  absl::Status Validate() const;
  // Whether it asks for the step of this run, whose version is then needed.
  bool IsForPresent(const SavedRun& run) const;

  std::vector<double> sigma_rels;
  std::optional<int64_t> step;
  std::vector<std::string> names;
};

struct Synthesized {
  struct Quality {
    double profile_error = 0;
    std::vector<std::string> warnings;
  };

  SavedRun run;                   // With a track for each width.
  std::vector<Quality> averages;  // Of each.
};

// One attempt. It needs its entries to stay on the disk only until Open has returned.
class Synthesis {
 public:
  // `present` has archived tracks alone, and outlives it. `entries` are its own, in order.
  static absl::StatusOr<Synthesis> Plan(const SavedRun& present, const ArchiveEntries& entries,
                                        const SynthesisRequest& request);

  absl::Status Open(FileSystem& files);
  absl::StatusOr<Synthesized> Run(HostDevice& host, MixProgress progress);

  // After DATA_LOSS, the path of the entry that caused it.
  const std::string& damaged() const { return damaged_; }

 private:
  // A track of an entry, or else of the present version.
  struct Source {
    std::shared_ptr<const ArchiveEntry> entry;
    size_t track;
  };

  Synthesis(const SavedRun& present, Layout layout)
      : present_(present), layout_(std::move(layout)) {}

  void Solve(const Registration& target, const ArchiveEntries& earlier,
             const std::vector<double>& sigma_rels);

  const SavedRun& present_;
  Layout layout_;
  std::shared_ptr<const ArchiveEntry> target_;  // Null for the present.
  std::vector<Source> sources_;                 // For each ingredient.
  Recipe recipe_;
  Synthesized result_;
  std::string damaged_;
};

}  // namespace ema

#endif  // EMA_SERVER_STORAGE_ARCHIVE_SYNTHESIS_H_
