// A checkpoint's files as the buffers of a version, so that readers need no copy of them.

#ifndef EMA_SERVER_STORAGE_FILES_MAPPED_VERSION_H_
#define EMA_SERVER_STORAGE_FILES_MAPPED_VERSION_H_

#include <string>

#include "absl/status/statusor.h"
#include "common/os/thread_pool.h"
#include "server/core/shadow/version.h"
#include "server/storage/files/file_system.h"
#include "server/storage/files/manifest.h"

namespace ema {

// Checks each file of `checkpoint` against its checksum, and maps it. The result's layout has the
// offsets of the files, it takes nothing from the budget, and it must not be written to.
absl::StatusOr<Version> MapVersion(FileSystem& files, const std::string& checkpoint,
                                   const CheckpointManifest& manifest, HostDevice& host,
                                   ThreadPool& threads);

}  // namespace ema

#endif  // EMA_SERVER_STORAGE_FILES_MAPPED_VERSION_H_
