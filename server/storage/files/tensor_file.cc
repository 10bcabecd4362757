#include "server/storage/files/tensor_file.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <tuple>
#include <utility>
#include <vector>

#include "common/base/hash.h"
#include "common/base/status.h"
#include "common/tensor/safetensors_format.h"

namespace ema {
namespace {

// Part of the format. A block is hashed while its copy has left it in the cache.
constexpr int64_t kBlockBytes = int64_t{1} << 20;
// How far the disk is asked to run ahead of the threads that read.
constexpr size_t kBlocksAhead = 32;
// What is read at a time only to be hashed, which fits the stack and the cache.
constexpr int64_t kPieceBytes = int64_t{64} << 10;

// The memory that one block of a file comes from, or goes to.
using Block = std::vector<Bytes>;

FilePlan PlanOf(const VersionPart& part) { return {*part.version.layout, part.track.has_value()}; }

std::vector<Block> BlocksOf(Bytes opening, const FilePlan& plan, const VersionPart& part) {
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
  for (const size_t i : plan.positions) {
    add(Bytes(part.version.DataOf(part.track.value_or(0), i), part.version.layout->StoredBytes(i)));
  }
  return blocks;
}

using HashState = std::unique_ptr<XXH3_state_t, decltype(&XXH3_freeState)>;

HashState NewHashState() {
  HashState state(XXH3_createState(), XXH3_freeState);
  XXH3_64bits_reset(state.get());
  return state;
}

uint64_t HashOf(const Block& block) {
  const HashState state = NewHashState();
  for (const Bytes bytes : block) XXH3_64bits_update(state.get(), bytes.data(), bytes.size());
  return XXH3_64bits_digest(state.get());
}

uint64_t ChecksumOf(const std::vector<uint64_t>& hashes) {
  return XXH3_64bits(hashes.data(), hashes.size() * sizeof(uint64_t));
}

// `hash_block` reads a block at its offset.
absl::Status CheckBlocks(
    const StoredFile& file, const std::string& path, const FileSum& sum, ThreadPool& threads,
    absl::FunctionRef<absl::StatusOr<uint64_t>(size_t block, int64_t offset)> hash_block) {
  const size_t blocks = RoundUp(sum.bytes, kBlockBytes) / kBlockBytes;
  const auto offset_of = [](size_t block) { return static_cast<int64_t>(block) * kBlockBytes; };
  const auto prefetch = [&](size_t block) {
    if (block < blocks) file.Prefetch(offset_of(block), kBlockBytes);
  };
  for (size_t i = 0; i < kBlocksAhead; ++i) prefetch(i);
  std::vector<absl::StatusOr<uint64_t>> results(blocks);
  threads.ParallelFor(blocks, [&](size_t i) {
    prefetch(i + kBlocksAhead);
    results[i] = hash_block(i, offset_of(i));
  });
  std::vector<uint64_t> hashes;
  for (const absl::StatusOr<uint64_t>& result : results) {
    EMA_ASSIGN_OR_RETURN(hashes.emplace_back(), result);
  }
  if (ChecksumOf(hashes) == sum.checksum) return absl::OkStatus();
  return absl::DataLossError(path + " does not match its checksum");
}

}  // namespace

FilePlan::FilePlan(const Layout& layout, bool of_track)
    : FilePlan(layout, of_track, [&](size_t i) { return layout.StoredDtype(i); }) {}

FilePlan::FilePlan(const Layout& layout, bool of_track, absl::FunctionRef<Dtype(size_t)> dtype_of) {
  // Wide types come first, which keeps every tensor aligned.
  std::vector<std::tuple<int64_t, size_t, Dtype>> order;
  for (size_t i = 0; i < layout.manifest.size(); ++i) {
    const Rule rule = layout.manifest[i].rule;
    if (of_track ? !IsPushed(rule) : rule != Rule::kOnce) continue;
    const Dtype dtype = dtype_of(i);
    order.emplace_back(-DtypeSize(dtype), i, dtype);
  }
  std::sort(order.begin(), order.end());
  for (const auto& [width, i, dtype] : order) {
    positions.push_back(i);
    tensors.emplace_back(layout.manifest[i]).dtype = dtype;
    data_bytes += tensors.back().bytes();
  }
}

std::string FilePlan::Opening(std::map<std::string, std::string> metadata) const {
  safetensors::Header header{tensors, std::move(metadata)};
  for (TensorSpec& tensor : header.tensors) {
    // No tensor has the empty name, and a restore takes the names from the manifest.
    if (tensor.name == safetensors::kMetadataKey) tensor.name.clear();
  }
  const std::string text = safetensors::HeaderText(header);
  const uint64_t length = text.size();
  std::string opening(sizeof(length), '\0');
  std::memcpy(opening.data(), &length, sizeof(length));
  return opening + text;
}

absl::StatusOr<std::unique_ptr<StoredFile>> OpenTensorFile(FileSystem& files,
                                                           const std::string& path,
                                                           const FileSum& sum, int64_t data_bytes) {
  absl::StatusOr<std::unique_ptr<StoredFile>> opened = files.Open(path);
  if (absl::IsNotFound(opened.status())) return absl::DataLossError(path + " is missing");
  EMA_RETURN_IF_ERROR(opened.status());
  if (const int64_t size = (*opened)->size(); size != sum.bytes) {
    return absl::DataLossError(absl::StrCat(path, " has ", size, " bytes, not ", sum.bytes));
  }
  if (sum.bytes - data_bytes > safetensors::kLengthBytes) return opened;
  return InvalidError(path, " is too small for the tensors of its manifest");
}

absl::StatusOr<FileSum> WriteTensorFile(FileSystem& files, const std::string& path,
                                        const VersionPart& from,
                                        std::map<std::string, std::string> metadata,
                                        const std::atomic<bool>& cancel) {
  const FilePlan plan = PlanOf(from);
  std::string opening = plan.Opening(std::move(metadata));
  EMA_ASSIGN_OR_RETURN(const std::unique_ptr<NewFile> file, files.Create(path));
  std::vector<uint64_t> hashes;
  int64_t size = 0;
  for (const Block& block : BlocksOf(BytesOf(opening), plan, from)) {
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
  const FilePlan plan = PlanOf(to);
  EMA_ASSIGN_OR_RETURN(const auto file, OpenTensorFile(files, path, sum, plan.data_bytes));
  const int64_t opening_bytes = sum.bytes - plan.data_bytes;
  // The manifest says all that the header does, so that is only hashed.
  EMA_RETURN_IF_ERROR(CheckMemoryAvailable(opening_bytes));
  std::string opening(opening_bytes, '\0');
  const std::vector<Block> blocks = BlocksOf(BytesOf(opening), plan, to);
  const StoredFile& from = *file;
  return CheckBlocks(from, path, sum, threads,
                     [&](size_t i, int64_t offset) -> absl::StatusOr<uint64_t> {
                       for (const Bytes bytes : blocks[i])
                         TouchPages(bytes.data(), std::ssize(bytes));
                       EMA_RETURN_IF_ERROR(from.Read(offset, blocks[i]));
                       return HashOf(blocks[i]);
                     });
}

absl::Status CheckTensorFile(const StoredFile& file, const std::string& path, const FileSum& sum,
                             ThreadPool& threads) {
  // Not through a mapping, where a bad sector would be a signal and no error.
  const auto hash = [&](size_t /*block*/, int64_t offset) -> absl::StatusOr<uint64_t> {
    std::array<std::byte, kPieceBytes> piece;  // NOLINT(*-member-init): it is read into.
    const HashState state = NewHashState();
    for (const int64_t end = std::min(offset + kBlockBytes, sum.bytes); offset < end;) {
      const Bytes bytes = Bytes(piece).first(std::min(kPieceBytes, end - offset));
      EMA_RETURN_IF_ERROR(file.Read(offset, {&bytes, 1}));
      XXH3_64bits_update(state.get(), bytes.data(), bytes.size());
      offset += std::ssize(bytes);
    }
    return XXH3_64bits_digest(state.get());
  };
  return CheckBlocks(file, path, sum, threads, hash);
}

}  // namespace ema
