// Snapshot::Save, which writes the format of safetensors_format.h.

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>

#include "absl/strings/str_join.h"
#include "client/cpp/shards/assembly.h"
#include "common/base/random_id.h"
#include "common/base/status.h"
#include "common/tensor/safetensors_format.h"
#include "ema/snapshot.h"

namespace ema {
namespace {

using safetensors::kMaxHeaderBytes;

// Small enough that progress shows within one large tensor.
constexpr size_t kWriteBytes = size_t{8} << 20;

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
  if (const std::optional<Synthesis>& synthesis = snapshot.synthesis) {
    header.metadata["ema.sigma_rel"] = NumberText(synthesis->sigma_rel);
    header.metadata["ema.profile_error"] = absl::StrCat(synthesis->profile_error);
  }
  if (!snapshot.behind.empty()) {
    header.metadata["ema.behind"] = absl::StrJoin(snapshot.behind, ",", absl::PairFormatter(":"));
  }
  for (const auto& [name, tensor] : entries) {
    if (tensor->spec.part) {
      return InvalidError(TensorText(name),
                          " is only one rank's part, which a file cannot say; save a "
                          "snapshot that a Client took of the whole model");
    }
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

absl::Status WriteAt(const Fd& fd, int64_t offset, absl::string_view bytes, const std::string& path,
                     ByteCount* count = nullptr) {
  while (!bytes.empty()) {
    const ssize_t written =
        pwrite(fd.get(), bytes.data(), std::min(bytes.size(), kWriteBytes), offset);
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) return ErrnoError("cannot write " + path);
    bytes.remove_prefix(written);
    offset += written;
    if (count != nullptr) count->Add(written);
  }
  return absl::OkStatus();
}

absl::Status WriteFile(const Fd& fd, const Snapshot& snapshot, const std::string& header,
                       const std::vector<Entry>& entries, const std::string& path,
                       const Snapshot::WholeOf& whole_of, ByteCount& count) {
  const uint64_t length = header.size();
  EMA_RETURN_IF_ERROR(
      WriteAt(fd, 0, {reinterpret_cast<const char*>(&length), sizeof(length)}, path));
  EMA_RETURN_IF_ERROR(WriteAt(fd, sizeof(length), header, path));
  std::vector<Assembly::Wanted> wanted;
  std::vector<int64_t> offsets = {safetensors::kLengthBytes + std::ssize(header)};
  for (const Entry& entry : entries) {
    const TensorSpec& spec = entry.tensor->spec;
    if (snapshot.deferred) {
      wanted.push_back({static_cast<size_t>(entry.tensor - snapshot.tensors.data()), spec});
    } else {
      const std::byte* data = entry.tensor->data;
      if (whole_of) {
        EMA_ASSIGN_OR_RETURN(data, whole_of(entry.name));
      }
      const absl::string_view bytes(reinterpret_cast<const char*>(data), spec.bytes());
      EMA_RETURN_IF_ERROR(WriteAt(fd, offsets.back(), bytes, path, &count));
    }
    offsets.push_back(offsets.back() + spec.bytes());
  }
  const auto write = [&](size_t i, int64_t offset, absl::string_view bytes) {
    return WriteAt(fd, offsets[i] + offset, bytes, path);
  };
  if (snapshot.deferred) EMA_RETURN_IF_ERROR(snapshot.deferred->Read(wanted, write));
  return fsync(fd.get()) == 0 ? absl::OkStatus() : ErrnoError("cannot write " + path);
}

absl::Status SaveFile(const Snapshot& snapshot, const std::string& path,
                      const Snapshot::WholeOf& whole_of,
                      const std::function<void(int64_t, int64_t)>& on_progress) {
  const std::vector<Entry> entries = EntriesOf(snapshot);
  EMA_ASSIGN_OR_RETURN(const std::string header, HeaderOf(snapshot, entries));
  if (struct stat info{}; stat(path.c_str(), &info) == 0 && !S_ISREG(info.st_mode)) {
    return InvalidError("cannot write ", path, ": it is not a regular file");
  }
  const std::filesystem::path folder = std::filesystem::path(path).replace_filename(".");
  const std::string partial = folder / absl::StrCat(".ema-", absl::Hex(RandomId()), ".partial");
  const Fd fd(open(partial.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, DEFFILEMODE));
  if (!fd.valid()) return ErrnoError("cannot write " + path);
  // The header counts last, so that the stage lasts until the disk has caught up.
  const int64_t header_bytes = safetensors::kLengthBytes + std::ssize(header);
  int64_t total = header_bytes;
  for (const Entry& entry : entries) total += entry.tensor->spec.bytes();
  ByteCount count(snapshot.deferred ? nullptr : on_progress, total);
  absl::Status status = WriteFile(fd, snapshot, header, entries, path, whole_of, count);
  if (status.ok() && rename(partial.c_str(), path.c_str()) != 0) {
    status = ErrnoError("cannot write " + path);
  }
  if (!status.ok()) {
    unlink(partial.c_str());
    return status;
  }
  // Some file systems cannot sync a folder. The file is whole either way.
  const Fd folder_fd(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (folder_fd.valid()) fsync(folder_fd.get());
  count.Add(header_bytes);
  return absl::OkStatus();
}

}  // namespace

absl::Status Snapshot::Save(const std::string& path,
                            const std::function<void(int64_t, int64_t)>& on_progress) const {
  return SaveFile(*this, path, nullptr, on_progress);
}

absl::Status Snapshot::SaveWhole(const std::string& path, const WholeOf& whole_of) const {
  if (!whole_of) return InvalidError("whole_of is empty");
  Snapshot whole = *this;
  whole.model = ShardName::Parse(model).model;
  whole.deferred.reset();
  for (SnapshotTensor& tensor : whole.tensors) {
    if (tensor.spec.part) tensor.spec.shape = tensor.spec.part->whole;
    tensor.spec.part.reset();
  }
  return SaveFile(whole, path, whole_of, nullptr);
}

}  // namespace ema
