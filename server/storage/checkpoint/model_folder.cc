#include "server/storage/checkpoint/model_folder.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "absl/strings/str_format.h"
#include "common/base/status.h"
#include "server/storage/files/mapped_version.h"
#include "server/storage/files/tensor_file.h"

namespace ema {
namespace {

const char* FileOf(ModelFolder::Sequel sequel) {
  return sequel == ModelFolder::Sequel::kAnotherRun ? "/replaced" : "/behind";
}

}  // namespace

ModelFolder::ModelFolder(StateFolder& state, std::string path, Retention retention)
    : state_(state), files_(state.files()), path_(std::move(path)), retention_(retention) {}

absl::StatusOr<ModelFolder::Loaded> ModelFolder::Read(const std::string& checkpoint,
                                                      HostDevice& host, ThreadPool& threads,
                                                      Reading reading) {
  Loaded loaded{{checkpoint}};
  CheckpointManifest& manifest = loaded.checkpoint.manifest;
  EMA_ASSIGN_OR_RETURN(manifest, ReadManifest(files_, checkpoint));
  const Registration& run = manifest.run;
  if (state_.PathOf(run.name) != path_) {
    return InvalidError("it is of the model ", Quoted(run.name), ", whose folder is ",
                        state_.PathOf(run.name));
  }
  if (reading == Reading::kNone) {
    loaded.version = HollowVersion(host, Layout(run.manifest, run.shadow), run.saved->tracks);
    return loaded;
  }
  EMA_ASSIGN_OR_RETURN(loaded.version, reading == Reading::kMapped
                                           ? MapVersion(files_, checkpoint, manifest, host, threads)
                                           : Copy(loaded.checkpoint, host, threads,
                                                  reading == Reading::kCopiedWithinBudget));
  return loaded;
}

absl::StatusOr<Version> ModelFolder::Copy(const Checkpoint& checkpoint, HostDevice& host,
                                          ThreadPool& threads, bool within_budget) {
  const auto& [path, manifest] = checkpoint;
  const Registration& run = manifest.run;
  Layout layout(run.manifest, run.shadow);
  const int64_t bytes = layout.constant_bytes + std::ssize(run.tracks) * layout.track_bytes;
  if (within_budget || bytes > host.budget().limit()) {
    EMA_RETURN_IF_ERROR(host.budget().Reserve(bytes).status());
  }
  EMA_ASSIGN_OR_RETURN(Version version,
                       AllocateUntouched(host, std::move(layout), run.saved->tracks));
  for (size_t i = 0; i < run.tracks.size(); ++i) {
    EMA_RETURN_IF_ERROR(
        ReadTensorFile(files_, path + TrackFile(i), manifest.tracks[i], {version, i}, threads));
  }
  if (HasConstants(run.manifest)) {
    EMA_RETURN_IF_ERROR(
        ReadTensorFile(files_, path + kConstantsFile, manifest.constants, {version}, threads));
  }
  return version;
}

absl::StatusOr<std::optional<ModelFolder::Loaded>> ModelFolder::Load(
    HostDevice& host, ThreadPool& threads, std::vector<std::string>& damage, Reading reading) {
  EMA_ASSIGN_OR_RETURN(const Listing listing, ListVersions(files_, path_));
  for (size_t i = 0; i < listing.live; ++i) {
    const std::string& path = listing.versions[i];
    absl::StatusOr<Loaded> loaded = Read(path, host, threads, reading);
    if (loaded.ok()) {
      if (adopted_) return *std::move(loaded);
      // A daemon that was killed may have got no further than a rename.
      files_.SyncFolder(path).IgnoreError();
      files_.SyncFolder(path_).IgnoreError();
      return *std::move(loaded);
    }
    if (!absl::IsDataLoss(loaded.status())) return WithContext(loaded.status(), path);
    const absl::Status moved = state_.SetAside(path);
    if (!moved.ok()) to_keep_.push_back(path);
    damage.push_back(absl::StrCat(path, " is damaged: ", loaded.status().message(), "; ",
                                  moved.ok() ? absl::StrCat("it was set aside as ", kDamagedSuffix)
                                             : absl::StrCat("it stays: ", moved.message())));
  }
  return std::nullopt;
}

void ModelFolder::Adopt(const Loaded& loaded) {
  adopted_ = true;
  if (loaded.version.constants) NoteConstants(loaded.checkpoint, loaded.version);
}

const ModelFolder::Summary* ModelFolder::SummaryOf(const std::string& checkpoint) {
  if (const auto found = summaries_.find(checkpoint); found != summaries_.end()) {
    return &found->second;
  }
  const absl::StatusOr<CheckpointManifest> manifest = ReadManifest(files_, checkpoint);
  if (!manifest.ok()) return nullptr;
  const Registration& run = manifest->run;
  return &(summaries_[checkpoint] = {run.recovery->run_id, manifest->step(), run.saved->step});
}

absl::StatusOr<RunCheckpoints> ModelFolder::ListRun() {
  EMA_ASSIGN_OR_RETURN(const Listing listing, ListVersions(files_, path_));
  RunCheckpoints run;
  int64_t later = std::numeric_limits<int64_t>::max();
  for (size_t i = 0; i < listing.live; ++i) {
    const Summary* summary = SummaryOf(listing.versions[i]);
    if (summary == nullptr) continue;
    if (run.run_id.empty()) run.run_id = summary->run_id;
    if (summary->run_id != run.run_id) break;
    if (summary->last_step >= later) continue;
    later = summary->last_step;
    if (summary->step > 0) run.paths[later] = listing.versions[i];
  }
  return run;
}

absl::StatusOr<ModelFolder::Loaded> ModelFolder::LoadEarlier(const std::string& checkpoint,
                                                             HostDevice& host, Reading reading) {
  ThreadPool one_thread(1);
  absl::StatusOr<Loaded> loaded = Read(checkpoint, host, one_thread, reading);
  if (loaded.ok()) return loaded;
  if (absl::IsDataLoss(loaded.status())) state_.SetAside(checkpoint).IgnoreError();
  return WithContext(loaded.status(), checkpoint);
}

absl::Status ModelFolder::Promote(Checkpoint& checkpoint) {
  EMA_ASSIGN_OR_RETURN(const Listing listing, Prepare());
  std::string path = VersionPath(path_, listing.next, checkpoint.manifest.step());
  EMA_RETURN_IF_ERROR(files_.Rename(checkpoint.path, path));
  summaries_.erase(std::exchange(checkpoint.path, std::move(path)));
  return files_.SyncFolder(path_);
}

// Checkpoints take turns between two files, so that damage to one leaves the checkpoint before.
size_t ModelFolder::CopiesOfConstants() const { return retention_.checkpoints > 1 ? 2 : 1; }

void ModelFolder::NoteConstants(const Checkpoint& checkpoint, const Version& version) {
  if (constants_.lock() != version.constants) copies_.clear();
  constants_ = version.constants;
  copies_.push_back({checkpoint.path + kConstantsFile, checkpoint.manifest.constants});
  if (copies_.size() > CopiesOfConstants()) copies_.pop_front();
}

absl::StatusOr<Listing> ModelFolder::Prepare() {
  EMA_RETURN_IF_ERROR(state_.CreateModelFolder(path_));
  EMA_ASSIGN_OR_RETURN(Listing listing, ListVersions(files_, path_));
  for (const std::string& path : listing.partial) files_.Remove(path).IgnoreError();
  if (!std::exchange(adopted_, true)) {
    for (size_t i = 0; i < listing.live; ++i) to_keep_.push_back(listing.versions[i]);
  }
  for (; !to_keep_.empty(); to_keep_.pop_back()) {
    const absl::Status marked = WriteText(files_, to_keep_.back() + kKeepFile, "");
    if (absl::IsNotFound(marked)) continue;
    EMA_RETURN_IF_ERROR(marked);
    EMA_RETURN_IF_ERROR(files_.SyncFolder(to_keep_.back()));
  }
  return listing;
}

absl::StatusOr<Checkpoint> ModelFolder::Write(CheckpointManifest manifest, const Version& version,
                                              const std::atomic<bool>& cancel) {
  EMA_ASSIGN_OR_RETURN(const Listing listing, Prepare());
  const auto write = [&](const std::string& file, std::optional<size_t> track, auto metadata) {
    return WriteTensorFile(files_, file, {version, track}, std::move(metadata), cancel);
  };
  const bool links =
      constants_.lock() == version.constants && copies_.size() == CopiesOfConstants();
  EMA_ASSIGN_OR_RETURN(const std::string path,
                       WriteVersionFolder(files_, path_, listing.next, manifest, write,
                                          links ? std::optional(copies_.front()) : std::nullopt));
  summaries_[path] = {manifest.run.recovery->run_id, manifest.step(), manifest.run.saved->step};
  Checkpoint checkpoint{path, std::move(manifest)};
  NoteConstants(checkpoint, version);
  return checkpoint;
}

absl::Status ModelFolder::Amend(const Checkpoint& checkpoint) {
  EMA_RETURN_IF_ERROR(state_.Claim());
  EMA_ASSIGN_OR_RETURN(std::string text, ManifestText(checkpoint.manifest));
  return ReplaceText(files_, checkpoint.path, kManifestFile, std::move(text));
}

// The file is empty, so that a full disk takes it too.
absl::Status ModelFolder::Mark(const std::string& checkpoint, Sequel sequel) {
  EMA_RETURN_IF_ERROR(state_.Claim());
  EMA_RETURN_IF_ERROR(WriteText(files_, checkpoint + FileOf(sequel), ""));
  return files_.SyncFolder(checkpoint);
}

bool ModelFolder::IsMarked(const std::string& checkpoint, Sequel sequel) {
  return files_.Open(checkpoint + FileOf(sequel)).ok();
}

std::string ModelFolder::NewestDamaged() {
  const Listing listing = ListVersions(files_, path_).value_or(Listing());
  if (listing.damaged.empty()) return "";
  const std::string& newest = *std::ranges::max_element(listing.damaged);
  return newest > VersionPath(path_, listing.deleted, 0) ? newest : "";
}

bool ModelFolder::Has(const Checkpoint& checkpoint) {
  const auto has = [&](const std::string& file, const FileSum& sum) {
    const auto opened = files_.Open(checkpoint.path + file);
    return opened.ok() && (*opened)->size() == sum.bytes;
  };
  const CheckpointManifest& manifest = checkpoint.manifest;
  for (size_t i = 0; i < manifest.tracks.size(); ++i) {
    if (!has(TrackFile(i), manifest.tracks[i])) return false;
  }
  return (manifest.constants.bytes == 0 || has(kConstantsFile, manifest.constants)) &&
         files_.Open(checkpoint.path + kManifestFile).ok();
}

void ModelFolder::ForgetContents() {
  summaries_.clear();
  copies_.clear();
}

absl::Status ModelFolder::Rotate(const std::set<std::string>& needed) {
  EMA_ASSIGN_OR_RETURN(const Listing listing, ListVersions(files_, path_));
  std::set<std::string> runs;
  int newer = 0;
  for (const std::string& path : listing.versions) {
    const Summary* summary = SummaryOf(path);
    if (summary == nullptr) continue;  // What is not understood is not removed.
    // A run that never took a step holds no average.
    const bool ends_run = (summary->step > 0 || newer == 0) &&
                          runs.insert(summary->run_id).second &&
                          (retention_.runs == 0 || std::ssize(runs) - 1 <= retention_.runs);
    if (newer++ < retention_.checkpoints || ends_run || needed.contains(path) ||
        !absl::IsNotFound(files_.Open(path + kKeepFile).status())) {
      continue;
    }
    summaries_.erase(path);
    EMA_RETURN_IF_ERROR(RemoveVersionFolder(files_, path_, path));
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> ModelFolder::MarkDeleted() {
  EMA_ASSIGN_OR_RETURN(Listing listing, ListVersions(files_, path_));
  if (listing.versions.empty()) return false;
  const bool live = listing.live > 0;
  if (live) {
    EMA_ASSIGN_OR_RETURN(listing, Prepare());
    EMA_RETURN_IF_ERROR(
        WriteText(files_, absl::StrFormat("%s/%08d%s", path_, listing.next, kDeletedSuffix), ""));
  }
  // Also with a mark there, since an earlier call may have failed just here.
  EMA_RETURN_IF_ERROR(files_.SyncFolder(path_));
  return live;
}

absl::StatusOr<bool> ModelFolder::Erase() {
  const std::string partial = path_ + kPartialSuffix;
  const bool there = !absl::IsNotFound(files_.List(path_).status());
  if (!there && absl::IsNotFound(files_.List(partial).status())) return false;
  EMA_RETURN_IF_ERROR(state_.Claim());
  if (there) {
    EMA_RETURN_IF_ERROR(files_.Remove(partial));
    EMA_RETURN_IF_ERROR(files_.Rename(path_, partial));
  }
  ForgetContents();
  to_keep_.clear();
  EMA_RETURN_IF_ERROR(files_.SyncFolder(state_.models_path()));
  EMA_RETURN_IF_ERROR(files_.Remove(partial));
  return true;
}

}  // namespace ema
