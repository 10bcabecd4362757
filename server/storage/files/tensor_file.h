// One buffer of a version as a safetensors file, with a checksum that threads can share.

#ifndef EMA_SERVER_STORAGE_FILES_TENSOR_FILE_H_
#define EMA_SERVER_STORAGE_FILES_TENSOR_FILE_H_

#include <atomic>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "common/os/thread_pool.h"
#include "server/core/shadow/version.h"
#include "server/storage/files/file_system.h"
#include "server/storage/files/manifest.h"

namespace ema {

// A track of a version on the host, or else its constants.
struct VersionPart {
  const Version& version;
  std::optional<size_t> track;
};

// The tensors of one file in their order, each with the dtype that it has there.
struct FilePlan {
  // `dtype_of` is asked about each tensor of a track, or else of the constants.
  FilePlan(const Layout& layout, bool of_track, absl::FunctionRef<Dtype(size_t)> dtype_of);

  // That of a checkpoint, which has the dtypes of the layout.
  FilePlan(const Layout& layout, bool of_track);

  // The length and the header.
  std::string Opening(std::map<std::string, std::string> metadata) const;

  std::vector<size_t> positions;  // In the layout.
  Manifest tensors;
  int64_t data_bytes = 0;
};

// DATA_LOSS unless the file is there, with the size of `sum`. Its data is at its end.
absl::StatusOr<std::unique_ptr<StoredFile>> OpenTensorFile(FileSystem& files,
                                                           const std::string& path,
                                                           const FileSum& sum, int64_t data_bytes);

// Writes and syncs the file. CANCELLED soon after `cancel` is set.
absl::StatusOr<FileSum> WriteTensorFile(FileSystem& files, const std::string& path,
                                        const VersionPart& from,
                                        std::map<std::string, std::string> metadata,
                                        const std::atomic<bool>& cancel);

// Reads straight into the buffer, which need not have been touched. DATA_LOSS unless the file is
// there, and is the one of `sum`.
absl::Status ReadTensorFile(FileSystem& files, const std::string& path, const FileSum& sum,
                            const VersionPart& to, ThreadPool& threads);

// Reads the file only to compare it with `sum`. DATA_LOSS if they differ.
absl::Status CheckTensorFile(const StoredFile& file, const std::string& path, const FileSum& sum,
                             ThreadPool& threads);

}  // namespace ema

#endif  // EMA_SERVER_STORAGE_FILES_TENSOR_FILE_H_
