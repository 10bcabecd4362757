#include "server/storage/files/version_folder.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "common/base/status.h"

namespace ema {
namespace {

std::map<std::string, std::string> TrackMetadata(const Registration& run, size_t track) {
  const TrackProgress& progress = run.saved->tracks[track];
  std::map<std::string, std::string> metadata = {{"format", "pt"},
                                                 {"ema.model", run.name},
                                                 {"ema.track", run.tracks[track].name},
                                                 {"ema.run_id", run.recovery->run_id},
                                                 {"ema.step", absl::StrCat(progress.step)}};
  if (progress.samples > 0) metadata["ema.samples"] = absl::StrCat(progress.samples);
  return metadata;
}

absl::Status Fill(FileSystem& files, const std::string& folder, CheckpointManifest& manifest,
                  TensorFileWriter write_file, const std::optional<ConstantsFile>& same_constants) {
  const Registration& run = manifest.run;
  manifest.tracks.resize(run.tracks.size());
  for (size_t i = 0; i < run.tracks.size(); ++i) {
    EMA_ASSIGN_OR_RETURN(manifest.tracks[i],
                         write_file(folder + TrackFile(i), i, TrackMetadata(run, i)));
  }
  if (!HasConstants(run.manifest)) return absl::OkStatus();
  const std::string path = folder + kConstantsFile;
  if (same_constants && files.Link(same_constants->path, path).ok()) {
    manifest.constants = same_constants->sum;
    return absl::OkStatus();
  }
  // Over NFS a link can be made and still fail, and writing through it would harm its source.
  EMA_RETURN_IF_ERROR(files.Remove(path));
  EMA_ASSIGN_OR_RETURN(manifest.constants, write_file(path, std::nullopt, {{"format", "pt"}}));
  return absl::OkStatus();
}

}  // namespace

std::string TrackFile(size_t track) { return absl::StrCat("/track-", track, ".safetensors"); }

bool HasConstants(const Manifest& tensors) {
  return std::ranges::count(tensors, Rule::kOnce, &TensorSpec::rule) > 0;
}

std::string VersionPath(const std::string& parent, int64_t number, int64_t step) {
  return absl::StrFormat("%s/%08d-step-%d", parent, number, step);
}

absl::StatusOr<Listing> ListVersions(FileSystem& files, const std::string& parent) {
  const absl::StatusOr<std::vector<std::string>> names = files.List(parent);
  if (absl::IsNotFound(names.status())) return Listing();
  EMA_RETURN_IF_ERROR(names.status());
  Listing listing;
  std::vector<std::pair<int64_t, std::string>> numbered;
  for (const std::string& name : *names) {
    constexpr size_t kMostDigits = 18;
    const size_t digits = name.find_first_not_of("0123456789");
    int64_t number = 0;
    if (digits > kMostDigits || !absl::SimpleAtoi(name.substr(0, digits), &number)) continue;
    listing.next = std::max(listing.next, number + 1);
    const std::string path = absl::StrCat(parent, "/", name);
    absl::string_view rest = absl::string_view(name).substr(digits);
    if (name.ends_with(kPartialSuffix)) {
      listing.partial.push_back(path);
    } else if (name.ends_with(kDamagedSuffix)) {
      listing.damaged.push_back(path);
    } else if (rest == kDeletedSuffix) {
      listing.deleted = std::max(listing.deleted, number);
    } else if (int64_t step = 0;
               absl::ConsumePrefix(&rest, "-step-") && absl::SimpleAtoi(rest, &step)) {
      numbered.emplace_back(number, path);
    }
  }
  std::sort(numbered.rbegin(), numbered.rend());
  for (auto& [number, path] : numbered) {
    listing.versions.push_back(std::move(path));
    if (number > listing.deleted) ++listing.live;
  }
  return listing;
}

bool IsRemoved(FileSystem& files, const std::string& folder) {
  return absl::IsNotFound(files.Open(folder + kManifestFile).status());
}

absl::StatusOr<std::string> ReadManifestText(FileSystem& files, const std::string& folder) {
  const absl::StatusOr<std::unique_ptr<StoredFile>> file = files.Open(folder + kManifestFile);
  if (absl::IsNotFound(file.status())) return absl::DataLossError("its manifest is missing");
  EMA_RETURN_IF_ERROR(file.status());
  EMA_RETURN_IF_ERROR(CheckMemoryAvailable((*file)->size()));
  std::string text((*file)->size(), '\0');
  EMA_RETURN_IF_ERROR((*file)->Read(0, std::array{BytesOf(text)}));
  return text;
}

absl::StatusOr<CheckpointManifest> ReadManifest(FileSystem& files, const std::string& folder) {
  EMA_ASSIGN_OR_RETURN(const std::string text, ReadManifestText(files, folder));
  EMA_ASSIGN_OR_RETURN(CheckpointManifest manifest, ParseManifest(text));
  manifest.text_bytes = std::ssize(text);
  return manifest;
}

absl::StatusOr<std::string> WriteVersionFolder(FileSystem& files, const std::string& parent,
                                               int64_t number, CheckpointManifest& manifest,
                                               TensorFileWriter write_file,
                                               const std::optional<ConstantsFile>& same_constants) {
  std::string path = VersionPath(parent, number, manifest.step());
  const std::string partial = path + kPartialSuffix;
  const auto write = [&]() -> absl::Status {
    EMA_RETURN_IF_ERROR(files.CreateFolder(partial));
    EMA_RETURN_IF_ERROR(Fill(files, partial, manifest, write_file, same_constants));
    EMA_ASSIGN_OR_RETURN(std::string text, ManifestText(manifest));
    manifest.text_bytes = std::ssize(text);
    EMA_RETURN_IF_ERROR(WriteText(files, partial + kManifestFile, std::move(text)));
    EMA_RETURN_IF_ERROR(files.SyncFolder(partial));
    return files.Rename(partial, path);
  };
  if (absl::Status status = write(); !status.ok()) {
    files.Remove(partial).IgnoreError();
    return status;
  }
  EMA_RETURN_IF_ERROR(files.SyncFolder(parent));
  return path;
}

absl::Status RemoveVersionFolder(FileSystem& files, const std::string& parent,
                                 const std::string& folder) {
  // Under its own name, one that is half removed would pass for a damaged one.
  EMA_RETURN_IF_ERROR(files.Rename(folder, folder + kPartialSuffix));
  EMA_RETURN_IF_ERROR(files.SyncFolder(parent));
  return files.Remove(folder + kPartialSuffix);
}

}  // namespace ema
