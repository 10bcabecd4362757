#include "server/storage/tensor_file.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <utility>
#include <vector>

#include "common/hash.h"
#include "common/safetensors_format.h"
#include "common/status.h"

namespace ema {
namespace {

// Part of the format. A block is hashed while its copy has left it in the cache.
constexpr int64_t kBlockBytes = int64_t{1} << 20;
// How far the disk is asked to run ahead of the threads that read.
constexpr size_t kBlocksAhead = 32;
// MADV_POPULATE_WRITE, which older C libraries do not name.
constexpr int kPopulateWrite = 23;

// The memory that one block of a file comes from, or goes to.
using Block = std::vector<Bytes>;

// In the file's order. Wide types come first, which keeps every tensor aligned.
std::vector<size_t> TensorsOf(const VersionPart& part) {
  const Layout& layout = *part.version.layout;
  std::vector<size_t> tensors;
  for (size_t i = 0; i < layout.manifest.size(); ++i) {
    const Rule rule = layout.manifest[i].rule;
    if (part.track ? IsPushed(rule) : rule == Rule::kOnce) tensors.push_back(i);
  }
  const auto key = [&](size_t i) { return std::pair(-DtypeSize(layout.StoredDtype(i)), i); };
  std::sort(tensors.begin(), tensors.end(), [&](size_t a, size_t b) { return key(a) < key(b); });
  return tensors;
}

// The length and the header.
std::string OpeningOf(const VersionPart& part, std::map<std::string, std::string> metadata) {
  const Layout& layout = *part.version.layout;
  safetensors::Header header{.metadata = std::move(metadata)};
  for (const size_t i : TensorsOf(part)) {
    TensorSpec& tensor = header.tensors.emplace_back(layout.manifest[i]);
    tensor.dtype = layout.StoredDtype(i);
    // No tensor has the empty name, and a restore takes the names from the manifest.
    if (tensor.name == safetensors::kMetadataKey) tensor.name.clear();
  }
  const std::string text = safetensors::HeaderText(header);
  const uint64_t length = text.size();
  std::string opening(sizeof(length), '\0');
  std::memcpy(opening.data(), &length, sizeof(length));
  return opening + text;
}

std::vector<Block> BlocksOf(Bytes opening, const VersionPart& part) {
  std::vector<Block> blocks;
  size_t room = 0;
  const auto add = [&](Bytes bytes) {
    while (!bytes.empty()) {
      if (room == 0) {
        blocks.emplace_back();
        room = kBlockBytes;
      }
      const size_t taken = std::min(room, bytes.size());
      blocks.back().push_back(bytes.first(taken));
      bytes = bytes.subspan(taken);
      room -= taken;
    }
  };
  add(opening);
  for (const size_t i : TensorsOf(part)) {
    add(Bytes(part.version.DataOf(part.track.value_or(0), i), part.version.layout->StoredBytes(i)));
  }
  return blocks;
}

uint64_t HashOf(const Block& block) {
  const std::unique_ptr<XXH3_state_t, decltype(&XXH3_freeState)> state(XXH3_createState(),
                                                                       XXH3_freeState);
  XXH3_64bits_reset(state.get());
  for (const Bytes bytes : block) XXH3_64bits_update(state.get(), bytes.data(), bytes.size());
  return XXH3_64bits_digest(state.get());
}

uint64_t ChecksumOf(const std::vector<uint64_t>& hashes) {
  return XXH3_64bits(hashes.data(), hashes.size() * sizeof(uint64_t));
}

// One call for many pages is faster than a fault for each. If it fails, the faults do the work.
void Touch(const Block& block) {
  for (const Bytes bytes : block) {
    if (std::ssize(bytes) < 2 * PageSize()) continue;
    const size_t into_page = reinterpret_cast<uintptr_t>(bytes.data()) % PageSize();
    madvise(bytes.data() - into_page, bytes.size() + into_page, kPopulateWrite);
  }
}

}  // namespace

absl::StatusOr<FileSum> WriteTensorFile(FileSystem& files, const std::string& path,
                                        const VersionPart& from,
                                        std::map<std::string, std::string> metadata,
                                        const std::atomic<bool>& cancel) {
  std::string opening = OpeningOf(from, std::move(metadata));
  EMA_ASSIGN_OR_RETURN(const std::unique_ptr<NewFile> file, files.Create(path));
  std::vector<uint64_t> hashes;
  int64_t size = 0;
  for (const Block& block : BlocksOf(BytesOf(opening), from)) {
    if (cancel) return absl::CancelledError("the daemon is stopping");
    hashes.push_back(HashOf(block));
    EMA_RETURN_IF_ERROR(file->Append(block));
    for (const Bytes bytes : block) size += std::ssize(bytes);
  }
  EMA_RETURN_IF_ERROR(file->Sync());
  return FileSum{size, ChecksumOf(hashes)};
}

absl::Status ReadTensorFile(FileSystem& files, const std::string& path, const FileSum& sum,
                            const VersionPart& to, ThreadPool& threads) {
  const absl::StatusOr<std::unique_ptr<StoredFile>> opened = files.Open(path);
  if (absl::IsNotFound(opened.status())) return absl::DataLossError(path + " is missing");
  EMA_RETURN_IF_ERROR(opened.status());
  const StoredFile& file = **opened;
  if (file.size() != sum.bytes) {
    return absl::DataLossError(absl::StrCat(path, " has ", file.size(), " bytes, not ", sum.bytes));
  }
  int64_t opening_bytes = sum.bytes;
  for (const size_t i : TensorsOf(to)) opening_bytes -= to.version.layout->StoredBytes(i);
  if (opening_bytes <= safetensors::kLengthBytes) {
    return InvalidError(path, " is too small for the tensors of its manifest");
  }
  // The manifest says all that the header does, so that is only hashed.
  EMA_RETURN_IF_ERROR(CheckMemoryAvailable(opening_bytes));
  std::string opening(opening_bytes, '\0');
  const std::vector<Block> blocks = BlocksOf(BytesOf(opening), to);

  const auto offset_of = [](size_t block) { return static_cast<int64_t>(block) * kBlockBytes; };
  const auto prefetch = [&](size_t block) {
    if (block < blocks.size()) file.Prefetch(offset_of(block), kBlockBytes);
  };
  for (size_t i = 0; i < kBlocksAhead; ++i) prefetch(i);
  std::vector<uint64_t> hashes(blocks.size());
  std::vector<absl::Status> statuses(blocks.size());
  threads.ParallelFor(blocks.size(), [&](size_t i) {
    prefetch(i + kBlocksAhead);
    Touch(blocks[i]);
    statuses[i] = file.Read(offset_of(i), blocks[i]);
    hashes[i] = HashOf(blocks[i]);
  });
  for (const absl::Status& status : statuses) EMA_RETURN_IF_ERROR(status);
  if (ChecksumOf(hashes) == sum.checksum) return absl::OkStatus();
  return absl::DataLossError(path + " does not match its checksum");
}

}  // namespace ema
