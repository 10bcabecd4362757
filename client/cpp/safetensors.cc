// Snapshot::Save, which writes the format of safetensors_format.h.

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>

#include "common/random_id.h"
#include "common/safetensors_format.h"
#include "common/status.h"
#include "ema/snapshot.h"

namespace ema {
namespace {

using safetensors::kMaxHeaderBytes;

struct Entry {
  std::string name;
  const SnapshotTensor* tensor;
};

// The format has no aliases, so a tied tensor is written under each name. Wide types come first,
// which keeps every tensor aligned.
std::vector<Entry> EntriesOf(const Snapshot& snapshot) {
  std::vector<Entry> entries;
  for (const SnapshotTensor& tensor : snapshot.tensors) {
    if (tensor.spec.rule == Rule::kIgnore) continue;
    for (std::string& name : tensor.spec.names()) entries.push_back({std::move(name), &tensor});
  }
  std::sort(entries.begin(), entries.end(), [](const Entry& a, const Entry& b) {
    const int64_t wider = DtypeSize(a.tensor->spec.dtype) - DtypeSize(b.tensor->spec.dtype);
    return wider != 0 ? wider > 0 : a.name < b.name;
  });
  return entries;
}

absl::StatusOr<std::string> HeaderOf(const Snapshot& snapshot, const std::vector<Entry>& entries) {
  safetensors::Header header{.metadata = {{"format", "pt"},
                                          {"ema.model", snapshot.model},
                                          {"ema.track", snapshot.track},
                                          {"ema.run_id", snapshot.run_id},
                                          {"ema.step", absl::StrCat(snapshot.step())}}};
  if (const int64_t samples = snapshot.progress.samples)
    header.metadata["ema.samples"] = absl::StrCat(samples);
  for (const auto& [name, tensor] : entries) {
    if (name == safetensors::kMetadataKey) {
      return InvalidError("safetensors reserves the name ", name);
    }
    header.tensors.emplace_back(tensor->spec).name = name;
  }
  std::string text = safetensors::HeaderText(header);
  if (std::ssize(text) > kMaxHeaderBytes) {
    return InvalidError("the header takes ", text.size(), " bytes; the limit is ", kMaxHeaderBytes);
  }
  return text;
}

bool WriteAll(const Fd& fd, const void* data, size_t size) {
  for (size_t done = 0; done < size;) {
    const ssize_t written = write(fd.get(), static_cast<const char*>(data) + done, size - done);
    if (written < 0 && errno != EINTR) return false;
    done += std::max<ssize_t>(written, 0);
  }
  return true;
}

bool WriteFile(const Fd& fd, const std::string& header, const std::vector<Entry>& entries) {
  const uint64_t length = header.size();
  return WriteAll(fd, &length, sizeof(length)) && WriteAll(fd, header.data(), header.size()) &&
         std::all_of(entries.begin(), entries.end(),
                     [&](const Entry& entry) {
                       return WriteAll(fd, entry.tensor->data, entry.tensor->spec.bytes());
                     }) &&
         fsync(fd.get()) == 0;
}

}  // namespace

absl::Status Snapshot::Save(const std::string& path) const {
  const std::vector<Entry> entries = EntriesOf(*this);
  EMA_ASSIGN_OR_RETURN(const std::string header, HeaderOf(*this, entries));
  if (struct stat info{}; stat(path.c_str(), &info) == 0 && !S_ISREG(info.st_mode)) {
    return InvalidError("cannot write ", path, ": it is not a regular file");
  }
  const std::filesystem::path folder = std::filesystem::path(path).replace_filename(".");
  const std::string partial = folder / absl::StrCat(".ema-", absl::Hex(RandomId()), ".partial");
  const Fd fd(open(partial.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, DEFFILEMODE));
  if (!fd.valid() || !WriteFile(fd, header, entries) ||
      rename(partial.c_str(), path.c_str()) != 0) {
    absl::Status error = ErrnoError("cannot write " + path);
    unlink(partial.c_str());
    return error;
  }
  // Some file systems cannot sync a folder. The file is whole either way.
  const Fd folder_fd(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (folder_fd.valid()) fsync(folder_fd.get());
  return absl::OkStatus();
}

}  // namespace ema
