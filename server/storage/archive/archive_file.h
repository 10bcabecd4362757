// One buffer of a version as a file of an archive: safetensors in a narrower dtype, with checksums
// that let any tensor be read alone, and in pieces.

#ifndef EMA_SERVER_STORAGE_ARCHIVE_ARCHIVE_FILE_H_
#define EMA_SERVER_STORAGE_ARCHIVE_ARCHIVE_FILE_H_

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/storage/files/tensor_file.h"

namespace ema {

// Part of the format. A tensor's checksum is the sum of those of its pieces.
inline constexpr int64_t kPieceScalars = int64_t{1} << 17;
uint64_t PieceChecksum(const std::byte* data, int64_t bytes, int64_t piece);

// The real numbers of a tensor: two for each element that is complex.
int64_t ScalarsOf(const Layout& layout, size_t tensor);

// `wide` is as in FileSum.
FilePlan ArchivePlan(const Layout& layout, bool of_track, Dtype dtype,
                     const std::vector<int64_t>& wide);

// Writes and syncs the file, with a constant amount of memory.
absl::StatusOr<FileSum> WriteArchiveFile(FileSystem& files, const std::string& path,
                                         const VersionPart& from, Dtype dtype,
                                         std::map<std::string, std::string> metadata,
                                         HostDevice& host);

// The `tensors` of the sum that the file of a version's constants would have.
std::vector<uint64_t> ChecksumsOfConstants(const Version& version);

}  // namespace ema

#endif  // EMA_SERVER_STORAGE_ARCHIVE_ARCHIVE_FILE_H_
