// What a model's folder holds, run by run.

#ifndef EMA_SERVER_STORAGE_CHECKPOINT_INVENTORY_H_
#define EMA_SERVER_STORAGE_CHECKPOINT_INVENTORY_H_

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/core/model/registry.h"
#include "server/storage/files/manifest.h"
#include "server/storage/files/state_folder.h"

namespace ema {

struct Holding {
  StoredRun run;
  Lineage lineage;
  // Its checkpoints, the newest first, and then the archive's entries that no other run has.
  std::vector<std::string> folders;
};

// What one inventory leaves for the next, which would otherwise spend its time on parsing them
// again: manifests without their tensors and files, by the hash of their text.
using KnownManifests = std::map<size_t, CheckpointManifest>;

// The runs of the folder at `path`, the newest first, and then what is damaged or unreadable. The
// first is that of `model`, if that is not null. With no path, that is the only one. It changes
// nothing, and needs no lock.
absl::StatusOr<std::vector<Holding>> TakeInventory(const StateFolder& state,
                                                   const std::string& path, const Model* model,
                                                   KnownManifests* known = nullptr);

// The one of those that ema.v1.PruneRequest names, unless it must stay.
absl::StatusOr<Holding> FindToPrune(const StateFolder& state, const std::string& path,
                                    const Model* model, const std::string& run_id,
                                    KnownManifests* known = nullptr);
absl::Status IsLive();

// Also removes the folder at `path`, if that then holds only marks of deletion.
absl::Status RemoveHolding(StateFolder& state, const std::string& path, const Holding& holding);

}  // namespace ema

#endif  // EMA_SERVER_STORAGE_CHECKPOINT_INVENTORY_H_
