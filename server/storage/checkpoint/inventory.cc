#include "server/storage/checkpoint/inventory.h"

#include <algorithm>
#include <filesystem>
#include <set>
#include <utility>

#include "common/base/status.h"
#include "common/base/text.h"
#include "server/storage/files/version_folder.h"

namespace ema {
namespace {

// The run that `model` has, as if nothing of it were on the disk.
StoredRun CurrentRun(const Model& model) {
  const SavedRun now = model.run().Save();
  return {.name = now.registration.name,
          .run_id = now.mark.identity.run_id,
          .state = now.mark.state,
          .step = now.mark.step,
          .live = now.mark.state == RunState::kRunning || now.mark.transient,
          .since = now.mark.identity.since};
}

class Inventory {
 public:
  Inventory(FileSystem& files, const Model* model, KnownManifests* known)
      : files_(files), known_(known) {
    if (known_ != nullptr) earlier_.swap(*known_);
    if (model == nullptr) return;
    runs_.push_back({CurrentRun(*model), model->run().lineage()});
    name_ = runs_.front().run.name;
  }

  // Checkpoints come first, since they say which runs an archive's entry belongs to.
  absl::Status AddFolder(const std::string& parent, bool is_archive) {
    EMA_ASSIGN_OR_RETURN(const Listing listing, ListVersions(files_, parent));
    for (size_t i = 0; i < listing.versions.size(); ++i) {
      const std::string& path = listing.versions[i];
      const absl::StatusOr<CheckpointManifest> manifest = Read(path);
      if (manifest.ok() && is_archive) {
        AddEntry(path, *manifest);
      } else if (manifest.ok()) {
        Add(path, RunOf(*manifest, i < listing.live ? Standing::kEarlier : Standing::kDeleted));
      } else if (absl::IsResourceExhausted(manifest.status())) {
        return manifest.status();
      } else if (files_.Stat(path).ok()) {  // Otherwise it has just been rotated away.
        Add(path, absl::IsDataLoss(manifest.status()) ? damaged_ : unreadable_);
      }
    }
    for (const std::string& path : listing.damaged) {
      if (const auto manifest = Read(path); manifest.ok() && name_.empty()) {
        name_ = manifest->run.name;
      }
      Add(path, damaged_);
    }
    return absl::OkStatus();
  }

  std::vector<Holding> Finish(const std::string& path) && {
    for (Holding* other : {&damaged_, &unreadable_}) {
      if (!other->folders.empty()) runs_.push_back(std::move(*other));
    }
    const std::string folder_name = std::filesystem::path(path).filename();
    const bool keeps_all = !path.empty() && files_.Stat(path + kKeepFile).ok();
    for (Holding& one : runs_) {
      one.run.name = name_.empty() ? Printable(folder_name) : name_;
      one.run.kept |= keeps_all;
    }
    return std::move(runs_);
  }

 private:
  absl::StatusOr<CheckpointManifest> Read(const std::string& path) {
    EMA_ASSIGN_OR_RETURN(const std::string text, ReadManifestText(files_, path));
    const size_t hash = std::hash<std::string>()(text);
    const auto found = earlier_.find(hash);
    EMA_ASSIGN_OR_RETURN(CheckpointManifest whole,
                         found != earlier_.end() ? found->second : ParseManifest(text));
    whole.run.manifest = Manifest();
    CheckpointManifest brief{std::move(whole.run), whole.state};
    if (known_ != nullptr) known_->emplace(hash, brief);
    return brief;
  }

  Holding& RunOf(const CheckpointManifest& manifest, Standing standing) {
    const Registration& run = manifest.run;
    if (name_.empty()) name_ = run.name;
    for (Holding& one : runs_) {
      if (one.run.run_id == run.recovery->run_id) return one;
    }
    const bool finished = manifest.state == RunState::kFinished;
    return runs_.emplace_back(
        StoredRun{.run_id = run.recovery->run_id,
                  .standing = standing,
                  .state = finished ? RunState::kFinished : RunState::kCrashed,
                  .step = manifest.step(),
                  .since = run.recovery->since},
        run.saved->lineage);
  }

  void AddEntry(const std::string& path, const CheckpointManifest& manifest) {
    const auto has_it = [&](const Holding& one) {
      return one.lineage.Includes(manifest.run.saved->lineage, manifest.step());
    };
    const auto newest = std::ranges::find_if(runs_, has_it);
    if (newest == runs_.end()) return Add(path, RunOf(manifest, Standing::kEarlier));
    Add(path, *newest);
    if (std::ranges::count_if(runs_, has_it) > 1) newest->folders.pop_back();
  }

  void Add(const std::string& path, Holding& holding) {
    StoredRun& run = holding.run;
    if (run.bytes == 0) {
      // Not the manifest, which is written again when a run's state changes.
      const absl::StatusOr<FileInfo> track = files_.Stat(path + TrackFile(0));
      run.age_seconds = (track.ok() ? track : files_.Stat(path)).value_or(FileInfo()).age_seconds;
    }
    run.bytes += BytesUnder(files_, path, counted_);
    run.kept |= !absl::IsNotFound(files_.Stat(path + kKeepFile).status());
    holding.folders.push_back(path);
  }

  FileSystem& files_;
  KnownManifests* known_;
  KnownManifests earlier_;
  std::string name_;
  std::set<uint64_t> counted_;
  std::vector<Holding> runs_;
  Holding damaged_{{.standing = Standing::kDamaged}};
  Holding unreadable_{{.standing = Standing::kUnreadable, .kept = true}};
};

// Whatever somebody else has put there counts as something.
bool HoldsNothing(FileSystem& files, const std::string& folder) {
  const absl::StatusOr<std::vector<std::string>> names = files.List(folder);
  return names.ok() && std::ranges::all_of(*names, [&](const std::string& name) {
           return name.ends_with(kDeletedSuffix) || name.ends_with(kPartialSuffix) ||
                  ("/" + name == kArchiveFolder && HoldsNothing(files, folder + kArchiveFolder));
         });
}

}  // namespace

absl::StatusOr<std::vector<Holding>> TakeInventory(const StateFolder& state,
                                                   const std::string& path, const Model* model,
                                                   KnownManifests* known) {
  Inventory inventory(state.files(), model, known);
  if (!path.empty()) {
    EMA_RETURN_IF_ERROR(inventory.AddFolder(path, /*is_archive=*/false));
    EMA_RETURN_IF_ERROR(inventory.AddFolder(path + kArchiveFolder, /*is_archive=*/true));
  }
  return std::move(inventory).Finish(path);
}

absl::Status IsLive() { return MismatchError("its run is live"); }

absl::StatusOr<Holding> FindToPrune(const StateFolder& state, const std::string& path,
                                    const Model* model, const std::string& run_id,
                                    KnownManifests* known) {
  EMA_ASSIGN_OR_RETURN(std::vector<Holding> holdings, TakeInventory(state, path, model, known));
  for (Holding& holding : holdings) {
    if (holding.run.run_id != run_id) continue;
    if (holding.run.live) return IsLive();
    if (holding.run.kept) return MismatchError("its run is marked to be kept, or is unreadable");
    return std::move(holding);
  }
  return absl::NotFoundError(absl::StrCat("it has no run ", Quoted(run_id)));
}

absl::Status RemoveHolding(StateFolder& state, const std::string& path, const Holding& holding) {
  EMA_RETURN_IF_ERROR(state.Claim());
  FileSystem& files = state.files();
  for (const std::string& folder : holding.folders) {
    const absl::Status removed =
        RemoveVersionFolder(files, std::filesystem::path(folder).parent_path(), folder);
    if (!absl::IsNotFound(removed)) EMA_RETURN_IF_ERROR(removed);
  }
  return HoldsNothing(files, path) ? files.Remove(path) : absl::OkStatus();
}

}  // namespace ema
