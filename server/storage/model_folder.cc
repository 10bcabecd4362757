#include "server/storage/model_folder.h"

#include <algorithm>
#include <array>
#include <set>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "common/status.h"
#include "server/storage/tensor_file.h"

namespace ema {
namespace {

constexpr const char* kManifestFile = "/manifest.json";
constexpr const char* kConstantsFile = "/constants.safetensors";
constexpr const char* kKeepFile = "/keep";
constexpr const char* kDamagedSuffix = ".damaged";

std::string TrackFile(size_t track) { return absl::StrCat("/track-", track, ".safetensors"); }

bool HasConstants(const Manifest& tensors) {
  return std::any_of(tensors.begin(), tensors.end(),
                     [](const TensorSpec& tensor) { return tensor.rule == Rule::kOnce; });
}

// Unlike AllocateVersion, it leaves the first touch to the threads that read.
absl::StatusOr<Version> AllocateUntouched(HostDevice& host, const Registration& run) {
  Version version{.layout = std::make_shared<const Layout>(run.manifest, run.shadow)};
  const Layout& layout = *version.layout;
  const int64_t bytes = layout.constant_bytes + std::ssize(run.tracks) * layout.track_bytes;
  // It may overdraw the budget, unless it alone is over it.
  if (bytes > host.budget().limit()) return host.budget().Reserve(bytes).status();
  EMA_RETURN_IF_ERROR(host.CheckRoom(bytes));
  EMA_ASSIGN_OR_RETURN(version.constants, host.Allocate(layout.constant_bytes));
  version.pool = std::make_shared<BufferPool>(host, layout.track_bytes);
  version.pool->SetReserve(static_cast<int>(run.tracks.size()));
  EMA_RETURN_IF_ERROR(version.pool->Replenish());
  version.pool->SetReserve(0);
  for (const TrackProgress& progress : run.saved->tracks) {
    EMA_ASSIGN_OR_RETURN(std::shared_ptr<Buffer> buffer, version.pool->Acquire());
    version.tracks.push_back({std::move(buffer), progress});
  }
  return version;
}

}  // namespace

ModelFolder::ModelFolder(StateFolder& state, std::string path, Retention retention)
    : state_(state), files_(state.files()), path_(std::move(path)), retention_(retention) {}

absl::StatusOr<ModelFolder::Listing> ModelFolder::List() {
  const absl::StatusOr<std::vector<std::string>> names = files_.List(path_);
  if (absl::IsNotFound(names.status())) return Listing();
  EMA_RETURN_IF_ERROR(names.status());
  Listing listing;
  std::vector<std::pair<int64_t, std::string>> numbered;
  int64_t deleted = 0;
  for (const std::string& name : *names) {
    constexpr size_t kMostDigits = 18;
    const size_t digits = name.find_first_not_of("0123456789");
    int64_t number = 0;
    if (digits > kMostDigits || !absl::SimpleAtoi(name.substr(0, digits), &number)) continue;
    listing.next = std::max(listing.next, number + 1);
    const std::string path = absl::StrCat(path_, "/", name);
    absl::string_view rest = absl::string_view(name).substr(digits);
    if (name.ends_with(kPartialSuffix)) {
      listing.partial.push_back(path);
    } else if (rest == "-deleted") {
      deleted = std::max(deleted, number);
    } else if (int64_t step = 0;
               absl::ConsumePrefix(&rest, "-step-") && absl::SimpleAtoi(rest, &step)) {
      numbered.emplace_back(number, path);
    }
  }
  std::sort(numbered.rbegin(), numbered.rend());
  for (auto& [number, path] : numbered) {
    listing.checkpoints.push_back(std::move(path));
    if (number > deleted) ++listing.live;
  }
  return listing;
}

absl::StatusOr<CheckpointManifest> ModelFolder::ReadManifest(const std::string& checkpoint) {
  const absl::StatusOr<std::unique_ptr<StoredFile>> file = files_.Open(checkpoint + kManifestFile);
  if (absl::IsNotFound(file.status())) return absl::DataLossError("its manifest is missing");
  EMA_RETURN_IF_ERROR(file.status());
  EMA_RETURN_IF_ERROR(CheckMemoryAvailable((*file)->size()));
  std::string text((*file)->size(), '\0');
  EMA_RETURN_IF_ERROR((*file)->Read(0, std::array{BytesOf(text)}));
  return ParseManifest(text);
}

absl::StatusOr<ModelFolder::Loaded> ModelFolder::Read(const std::string& checkpoint,
                                                      HostDevice& host, ThreadPool& threads) {
  EMA_ASSIGN_OR_RETURN(CheckpointManifest manifest, ReadManifest(checkpoint));
  const Registration& run = manifest.run;
  if (state_.PathOf(run.name) != path_) {
    return InvalidError("it is of the model ", Quoted(run.name), ", whose folder is ",
                        state_.PathOf(run.name));
  }
  EMA_ASSIGN_OR_RETURN(Version version, AllocateUntouched(host, run));
  for (size_t i = 0; i < run.tracks.size(); ++i) {
    EMA_RETURN_IF_ERROR(ReadTensorFile(files_, checkpoint + TrackFile(i), manifest.tracks[i],
                                       {version, i}, threads));
  }
  if (HasConstants(run.manifest)) {
    EMA_RETURN_IF_ERROR(ReadTensorFile(files_, checkpoint + kConstantsFile, manifest.constants,
                                       {version}, threads));
  }
  return Loaded{{checkpoint, std::move(manifest)}, std::move(version)};
}

absl::Status ModelFolder::SetAside(const std::string& checkpoint) {
  EMA_RETURN_IF_ERROR(state_.Claim());
  return files_.Rename(checkpoint, checkpoint + kDamagedSuffix);
}

absl::StatusOr<std::optional<ModelFolder::Loaded>> ModelFolder::Load(
    HostDevice& host, ThreadPool& threads, std::vector<std::string>& damage) {
  EMA_ASSIGN_OR_RETURN(const Listing listing, List());
  for (size_t i = 0; i < listing.live; ++i) {
    const std::string& path = listing.checkpoints[i];
    absl::StatusOr<Loaded> loaded = Read(path, host, threads);
    if (loaded.ok()) {
      // A daemon that was killed may have got no further than a rename.
      files_.SyncFolder(path).IgnoreError();
      files_.SyncFolder(path_).IgnoreError();
      return *std::move(loaded);
    }
    if (!absl::IsDataLoss(loaded.status())) return WithContext(loaded.status(), path);
    const absl::Status moved = SetAside(path);
    if (!moved.ok()) to_keep_.push_back(path);
    damage.push_back(absl::StrCat(path, " is damaged: ", loaded.status().message(), "; ",
                                  moved.ok() ? absl::StrCat("it is set aside as ", kDamagedSuffix)
                                             : absl::StrCat("it stays: ", moved.message())));
  }
  return std::nullopt;
}

void ModelFolder::Adopt(const Loaded& loaded) {
  adopted_ = true;
  NoteConstants(loaded.checkpoint, loaded.version);
}

// Checkpoints take turns between two files, so that damage to one leaves the checkpoint before.
size_t ModelFolder::CopiesOfConstants() const { return retention_.checkpoints > 1 ? 2 : 1; }

void ModelFolder::NoteConstants(const Checkpoint& checkpoint, const Version& version) {
  if (constants_.lock() != version.constants) copies_.clear();
  constants_ = version.constants;
  copies_.push_back({checkpoint.path + kConstantsFile, checkpoint.manifest.constants});
  if (copies_.size() > CopiesOfConstants()) copies_.pop_front();
}

absl::Status ModelFolder::WriteText(const std::string& path, std::string text) {
  EMA_ASSIGN_OR_RETURN(const std::unique_ptr<NewFile> file, files_.Create(path));
  if (!text.empty()) EMA_RETURN_IF_ERROR(file->Append(std::array{BytesOf(text)}));
  return file->Sync();
}

absl::StatusOr<ModelFolder::Listing> ModelFolder::Prepare() {
  EMA_RETURN_IF_ERROR(state_.Claim());
  EMA_RETURN_IF_ERROR(files_.CreateFolder(state_.models_path()));
  EMA_RETURN_IF_ERROR(files_.CreateFolder(path_));
  EMA_RETURN_IF_ERROR(files_.SyncFolder(state_.models_path()));
  EMA_ASSIGN_OR_RETURN(Listing listing, List());
  for (const std::string& path : listing.partial) files_.Remove(path).IgnoreError();
  if (!std::exchange(adopted_, true)) {
    for (size_t i = 0; i < listing.live; ++i) to_keep_.push_back(listing.checkpoints[i]);
  }
  for (; !to_keep_.empty(); to_keep_.pop_back()) {
    const absl::Status marked = WriteText(to_keep_.back() + kKeepFile, "");
    if (absl::IsNotFound(marked)) continue;
    EMA_RETURN_IF_ERROR(marked);
    EMA_RETURN_IF_ERROR(files_.SyncFolder(to_keep_.back()));
  }
  return listing;
}

absl::Status ModelFolder::Fill(const std::string& folder, CheckpointManifest& manifest,
                               const Version& version, const std::atomic<bool>& cancel) {
  const Registration& run = manifest.run;
  EMA_RETURN_IF_ERROR(files_.CreateFolder(folder));
  manifest.tracks.resize(run.tracks.size());
  for (size_t i = 0; i < run.tracks.size(); ++i) {
    const TrackProgress& progress = version.tracks[i].progress;
    std::map<std::string, std::string> metadata = {{"format", "pt"},
                                                   {"ema.model", run.name},
                                                   {"ema.track", run.tracks[i].name},
                                                   {"ema.run_id", run.recovery->run_id},
                                                   {"ema.step", absl::StrCat(progress.step)}};
    if (progress.samples > 0) metadata["ema.samples"] = absl::StrCat(progress.samples);
    EMA_ASSIGN_OR_RETURN(manifest.tracks[i], WriteTensorFile(files_, folder + TrackFile(i),
                                                             {version, i}, metadata, cancel));
  }
  if (HasConstants(run.manifest)) {
    const std::string path = folder + kConstantsFile;
    if (constants_.lock() == version.constants && copies_.size() == CopiesOfConstants() &&
        files_.Link(copies_.front().path, path).ok()) {
      manifest.constants = copies_.front().sum;
    } else {
      // Over NFS a link can be made and still fail, and writing through it would harm its source.
      EMA_RETURN_IF_ERROR(files_.Remove(path));
      EMA_ASSIGN_OR_RETURN(manifest.constants,
                           WriteTensorFile(files_, path, {version}, {{"format", "pt"}}, cancel));
    }
  }
  EMA_ASSIGN_OR_RETURN(std::string text, ManifestText(manifest));
  EMA_RETURN_IF_ERROR(WriteText(folder + kManifestFile, std::move(text)));
  return files_.SyncFolder(folder);
}

absl::StatusOr<Checkpoint> ModelFolder::Write(CheckpointManifest manifest, const Version& version,
                                              const std::atomic<bool>& cancel) {
  EMA_ASSIGN_OR_RETURN(const Listing listing, Prepare());
  const std::string path = absl::StrFormat("%s/%08d-step-%d", path_, listing.next, manifest.step());
  const std::string partial = path + kPartialSuffix;
  absl::Status status = Fill(partial, manifest, version, cancel);
  if (status.ok()) status = files_.Rename(partial, path);
  if (!status.ok()) {
    files_.Remove(partial).IgnoreError();
    return status;
  }
  EMA_RETURN_IF_ERROR(files_.SyncFolder(path_));
  summaries_[path] = {manifest.run.recovery->run_id, manifest.step()};
  Checkpoint checkpoint{path, std::move(manifest)};
  NoteConstants(checkpoint, version);
  return checkpoint;
}

absl::Status ModelFolder::Amend(const Checkpoint& checkpoint) {
  EMA_RETURN_IF_ERROR(state_.Claim());
  const std::string path = checkpoint.path + kManifestFile;
  EMA_ASSIGN_OR_RETURN(std::string text, ManifestText(checkpoint.manifest));
  EMA_RETURN_IF_ERROR(WriteText(path + kPartialSuffix, std::move(text)));
  EMA_RETURN_IF_ERROR(files_.Rename(path + kPartialSuffix, path));
  return files_.SyncFolder(checkpoint.path);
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

absl::Status ModelFolder::Rotate() {
  EMA_ASSIGN_OR_RETURN(const Listing listing, List());
  std::set<std::string> runs;
  int newer = 0;
  for (const std::string& path : listing.checkpoints) {
    if (!summaries_.contains(path)) {
      const absl::StatusOr<CheckpointManifest> manifest = ReadManifest(path);
      if (!manifest.ok()) continue;  // What is not understood is not removed.
      summaries_[path] = {manifest->run.recovery->run_id, manifest->step()};
    }
    const auto& [run_id, step] = summaries_[path];
    // A run that never took a step holds no average.
    const bool ends_run = (step > 0 || newer == 0) && runs.insert(run_id).second &&
                          (retention_.runs == 0 || std::ssize(runs) - 1 <= retention_.runs);
    if (newer++ < retention_.checkpoints || ends_run ||
        !absl::IsNotFound(files_.Open(path + kKeepFile).status())) {
      continue;
    }
    // Under its own name, a half-removed checkpoint would pass for a damaged one.
    EMA_RETURN_IF_ERROR(files_.Rename(path, path + kPartialSuffix));
    summaries_.erase(path);
    EMA_RETURN_IF_ERROR(files_.SyncFolder(path_));
    EMA_RETURN_IF_ERROR(files_.Remove(path + kPartialSuffix));
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> ModelFolder::MarkDeleted() {
  EMA_ASSIGN_OR_RETURN(Listing listing, List());
  if (listing.checkpoints.empty()) return false;
  const bool live = listing.live > 0;
  if (live) {
    EMA_ASSIGN_OR_RETURN(listing, Prepare());
    EMA_RETURN_IF_ERROR(WriteText(absl::StrFormat("%s/%08d-deleted", path_, listing.next), ""));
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
  summaries_.clear();
  copies_.clear();
  to_keep_.clear();
  EMA_RETURN_IF_ERROR(files_.SyncFolder(state_.models_path()));
  EMA_RETURN_IF_ERROR(files_.Remove(partial));
  return true;
}

}  // namespace ema
