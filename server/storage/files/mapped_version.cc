#include "server/storage/files/mapped_version.h"

#include <memory>
#include <utility>

#include "common/base/status.h"
#include "server/storage/files/tensor_file.h"
#include "server/storage/files/version_folder.h"

namespace ema {
namespace {

// The daemon keeps nothing for a reader of it, and so counts none.
class FileBuffer final : public Buffer {
 public:
  // Stands for a file that would have no tensors.
  FileBuffer() = default;
  FileBuffer(std::unique_ptr<StoredFile> file, Mapping mapping)
      : file_(std::move(file)), mapping_(std::move(mapping)) {}

  std::byte* data() const override { return mapping_.data(); }
  int64_t size() const override { return mapping_.size(); }
  void Prefault() override {}
  absl::StatusOr<Fd> Open() const override { return file_->Descriptor(); }
  absl::StatusOr<Fd> Share(Claim /*claim*/) const override { return Open(); }
  bool IsShared() const override { return false; }
  bool IsFile() const override { return true; }

 private:
  const std::unique_ptr<StoredFile> file_;
  const Mapping mapping_;
};

void PlaceTensors(const FilePlan& plan, int64_t offset, Layout& layout) {
  for (const size_t i : plan.positions) {
    layout.offsets[i] = std::exchange(offset, offset + layout.StoredBytes(i));
  }
}

}  // namespace

absl::StatusOr<Version> MapVersion(FileSystem& files, const std::string& checkpoint,
                                   const CheckpointManifest& manifest, HostDevice& host,
                                   ThreadPool& threads) {
  const auto map = [&](const std::string& name, const FileSum& sum,
                       const FilePlan& plan) -> absl::StatusOr<std::shared_ptr<const Buffer>> {
    const std::string path = checkpoint + name;
    EMA_ASSIGN_OR_RETURN(auto file, OpenTensorFile(files, path, sum, plan.data_bytes));
    EMA_RETURN_IF_ERROR(CheckTensorFile(*file, path, sum, threads));
    EMA_ASSIGN_OR_RETURN(const Fd fd, file->Descriptor());
    EMA_ASSIGN_OR_RETURN(Mapping mapping, Mapping::OfFile(fd, sum.bytes, Mapping::Access::kRead));
    return std::make_shared<FileBuffer>(std::move(file), std::move(mapping));
  };
  const Registration& run = manifest.run;
  const auto layout = std::make_shared<Layout>(run.manifest, run.shadow);
  Version version{layout, BufferPool::Create(host, layout->track_bytes),
                  std::make_shared<FileBuffer>()};
  const FilePlan track(*layout, /*of_track=*/true);
  PlaceTensors(track, 0, *layout);
  for (size_t i = 0; i < run.tracks.size(); ++i) {
    EMA_ASSIGN_OR_RETURN(auto buffer, map(TrackFile(i), manifest.tracks[i], track));
    version.tracks.push_back(
        {std::move(buffer), run.saved->tracks[i], manifest.tracks[i].bytes - track.data_bytes});
  }
  if (HasConstants(run.manifest)) {
    const FilePlan constants(*layout, /*of_track=*/false);
    PlaceTensors(constants, manifest.constants.bytes - constants.data_bytes, *layout);
    EMA_ASSIGN_OR_RETURN(version.constants, map(kConstantsFile, manifest.constants, constants));
  }
  return version;
}

}  // namespace ema
