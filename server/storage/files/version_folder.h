// What a checkpoint and an archive's entry have in common: a folder with a manifest and a file for
// each track, which is there whole or not at all.

#ifndef EMA_SERVER_STORAGE_FILES_VERSION_FOLDER_H_
#define EMA_SERVER_STORAGE_FILES_VERSION_FOLDER_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "server/storage/files/file_system.h"
#include "server/storage/files/manifest.h"

namespace ema {

inline constexpr const char* kManifestFile = "/manifest.json";
inline constexpr const char* kConstantsFile = "/constants.safetensors";
inline constexpr const char* kDeletedSuffix = "-deleted";
inline constexpr const char* kDamagedSuffix = ".damaged";
std::string TrackFile(size_t track);

bool HasConstants(const Manifest& tensors);

// What a folder of such folders holds.
struct Listing {
  std::vector<std::string> versions;  // Paths, the newest first.
  size_t live = 0;                    // How many of them came after the last mark of deletion.
  std::vector<std::string> partial;
  std::vector<std::string> damaged;  // Those that were set aside.
  int64_t deleted = 0;               // The number of the last mark of deletion.
  int64_t next = 1;                  // The number to give.
};

std::string VersionPath(const std::string& parent, int64_t number, int64_t step);

// A folder that is not there is empty.
absl::StatusOr<Listing> ListVersions(FileSystem& files, const std::string& parent);

// Whether a checkpoint or an entry is known to be there no more. One that cannot be read is not.
bool IsRemoved(FileSystem& files, const std::string& folder);

absl::StatusOr<std::string> ReadManifestText(FileSystem& files, const std::string& folder);
absl::StatusOr<CheckpointManifest> ReadManifest(FileSystem& files, const std::string& folder);

// Writes and syncs the file of a track, or else of the constants, with this metadata.
using TensorFileWriter = absl::FunctionRef<absl::StatusOr<FileSum>(
    const std::string& path, std::optional<size_t> track, std::map<std::string, std::string>)>;

struct ConstantsFile {
  std::string path;
  FileSum sum;
};

// Makes a folder durable, enters its files in `manifest`, and returns its path. It links to
// `same_constants`, if given and if it can, instead of writing them again.
absl::StatusOr<std::string> WriteVersionFolder(FileSystem& files, const std::string& parent,
                                               int64_t number, CheckpointManifest& manifest,
                                               TensorFileWriter write_file,
                                               const std::optional<ConstantsFile>& same_constants);

absl::Status RemoveVersionFolder(FileSystem& files, const std::string& parent,
                                 const std::string& folder);

}  // namespace ema

#endif  // EMA_SERVER_STORAGE_FILES_VERSION_FOLDER_H_
