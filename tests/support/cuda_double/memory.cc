// An allocation is a memfd. An importer opens it through /proc, and holds a lock on it that ends
// with its mapping or its life.

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <bit>
#include <cstring>
#include <fstream>
#include <map>
#include <mutex>

#include "common/cuda/gpu.h"
#include "tests/support/cuda_double/double.h"

namespace ema::cuda {
namespace {

struct Block {
  std::byte* bytes;
  int64_t size;
  int fd;
  int gpu;
  bool imported;
  uint64_t id;
  bool exportable = true;
};

struct Exported {
  int64_t pid;
  int64_t fd;
  int64_t size;
  int64_t gpu;
  std::array<char, 32> unused;
};

struct State {
  std::mutex mutex;
  std::map<const std::byte*, Block> blocks;  // By GPU address.
  std::map<const std::byte*, int64_t> pins;
  uint64_t last_id = 0;
};

State& Memories() {
  static auto* const state = new State();
  return *state;
}

// The entry that starts at or before `address`, and holds `bytes` from there.
template <class Map, class SizeOf>
auto Holding(Map& map, const void* address, int64_t bytes, SizeOf size_of) {
  const auto* start = static_cast<const std::byte*>(address);
  auto entry = map.upper_bound(start);
  if (entry == map.begin()) return map.end();
  --entry;
  return start - entry->first + bytes <= size_of(entry->second) ? entry : map.end();
}

auto BlockHolding(const void* address, int64_t bytes) {
  return Holding(Memories().blocks, address, bytes, [](const Block& block) { return block.size; });
}

// Addresses are never given out again, so a stale one is always caught.
void* Add(int fd, int64_t size, bool imported) {
  void* address = mmap(nullptr, size + 1, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  void* bytes = mmap(nullptr, size, PROT_READ | (imported ? 0 : PROT_WRITE), MAP_SHARED, fd, 0);
  if (!imported) std::memset(bytes, 0xFF, size);  // NaN in every float type.
  const std::lock_guard lock(Memories().mutex);
  Memories().blocks[static_cast<std::byte*>(address)] = {
      static_cast<std::byte*>(bytes), size, fd, CurrentGpu(), imported, ++Memories().last_id};
  return address;
}

int Remove(void* address, bool imported) {
  const std::lock_guard lock(Memories().mutex);
  const auto entry = Memories().blocks.extract(static_cast<std::byte*>(address));
  if (!entry || entry.mapped().imported != imported) {
    return Violation("a release of what is not held");
  }
  const Block& block = entry.mapped();
  struct flock probe{.l_type = F_WRLCK};
  if (!imported && fcntl(block.fd, F_OFD_GETLK, &probe) == 0 && probe.l_type != F_UNLCK) {
    Violation("memory was freed while another process had it imported");
  }
  munmap(block.bytes, block.size);
  close(block.fd);
  return 0;
}

}  // namespace

std::byte* Resolve(int gpu, const void* address, int64_t bytes) {
  const std::lock_guard lock(Memories().mutex);
  const auto entry = BlockHolding(address, bytes);
  if (entry != Memories().blocks.end() && entry->second.gpu == gpu) {
    return entry->second.bytes + (static_cast<const std::byte*>(address) - entry->first);
  }
  if (IsSet("cpu-kernels")) return static_cast<std::byte*>(const_cast<void*>(address));
  Violation("a GPU used " + std::to_string(bytes) + " bytes that it has not allocated or imported");
  Spoil();
  return nullptr;
}

bool IsPinned(const void* host, int64_t bytes) {
  const std::lock_guard lock(Memories().mutex);
  return Holding(Memories().pins, host, bytes, [](int64_t size) { return size; }) !=
         Memories().pins.end();
}

int cuMemGetInfo_v2(size_t* free, size_t* total) {
  EMA_DOUBLE_ENTER();
  if (!(std::ifstream(FileNamed("free-bytes")) >> *total)) *total = size_t{1} << 32;
  *free = *total;
  const std::lock_guard lock(Memories().mutex);
  for (const auto& [address, block] : Memories().blocks) {
    if (!block.imported && block.gpu == CurrentGpu()) *free -= std::min<size_t>(*free, block.size);
  }
  return 0;
}

int cuMemAlloc_v2(void** address, size_t bytes) {
  size_t free = 0;
  size_t total = 0;
  if (const int result = cuMemGetInfo_v2(&free, &total); result != 0) return result;
  if (bytes > free) return kOutOfMemory;
  const int fd = memfd_create(("ema-double-" + std::to_string(getpid())).c_str(), MFD_CLOEXEC);
  if (ftruncate(fd, static_cast<int64_t>(bytes)) != 0) return kOutOfMemory;
  *address = Add(fd, static_cast<int64_t>(bytes), false);
  return 0;
}

int cuMemFree_v2(void* address) {
  EMA_DOUBLE_ENTER();
  SynchronizeGpu();
  return Remove(address, false);
}

int cuMemGetAddressRange_v2(void** base, size_t* size, const void* address) {
  EMA_DOUBLE_ENTER();
  const std::lock_guard lock(Memories().mutex);
  const auto entry = BlockHolding(address, 1);
  if (entry == Memories().blocks.end()) return kInvalidValue;
  *base = const_cast<std::byte*>(entry->first);
  *size = entry->second.size;
  return 0;
}

int cuMemHostRegister_v2(void* host, size_t bytes, unsigned /*flags*/) {
  EMA_DOUBLE_ENTER();
  const std::lock_guard lock(Memories().mutex);
  const bool added = Memories().pins.emplace(static_cast<std::byte*>(host), bytes).second;
  return added ? 0 : Violation("host memory was pinned twice, or unmapped while pinned");
}

int cuMemHostUnregister(void* host) {
  EMA_DOUBLE_ENTER();
  SynchronizeGpu();
  const std::lock_guard lock(Memories().mutex);
  return Memories().pins.erase(static_cast<std::byte*>(host)) == 1 ? 0 : Violation("no such pin");
}

int cuPointerGetAttribute(void* value, int attribute, const void* address) {
  const std::lock_guard lock(Memories().mutex);
  const auto entry = BlockHolding(address, 1);
  if (entry == Memories().blocks.end()) return kInvalidValue;
  if (attribute == kAttributeBufferId) *static_cast<uint64_t*>(value) = entry->second.id;
  if (attribute == kAttributeIpcCapable) *static_cast<bool*>(value) = entry->second.exportable;
  return 0;
}

int cuIpcGetMemHandle(IpcHandle* handle, const void* address) {
  EMA_DOUBLE_ENTER();
  const std::lock_guard lock(Memories().mutex);
  const auto entry = Memories().blocks.find(static_cast<const std::byte*>(address));
  if (entry == Memories().blocks.end()) {
    return Violation("an export of what is no allocation's base");
  }
  const Block& block = entry->second;
  if (!block.exportable) return kInvalidValue;
  if (block.size % kBlockBytes != 0) return Violation("an export exposed a block's other contents");
  *handle = std::bit_cast<IpcHandle>(Exported{getpid(), block.fd, block.size, block.gpu});
  return 0;
}

int cuIpcOpenMemHandle_v2(void** address, IpcHandle handle, unsigned /*flags*/) {
  EMA_DOUBLE_ENTER();
  const auto exported = std::bit_cast<Exported>(handle);
  if (exported.pid == getpid()) return kInvalidContext;
  if (!IsVisible(static_cast<int>(exported.gpu))) return kInvalidValue;
  if (exported.gpu != CurrentGpu() && IsSet("no-peers")) return kNoPeerAccess;
  const std::string path =
      "/proc/" + std::to_string(exported.pid) + "/fd/" + std::to_string(exported.fd);
  const int fd = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  struct flock shared{.l_type = F_RDLCK};
  if (fd < 0 || fcntl(fd, F_OFD_SETLK, &shared) != 0) return kInvalidValue;
  *address = Add(fd, exported.size, true);
  return 0;
}

int cuIpcCloseMemHandle(void* address) {
  EMA_DOUBLE_ENTER();
  return Remove(address, true);
}

// Frees an allocation, whoever has it imported, and makes another at its address.
EMA_DOUBLE_EXPORT ema_double_reallocate(void* address, size_t bytes) {
  void* other = nullptr;
  if (const int result = cuMemAlloc_v2(&other, bytes); result != 0) return result;
  SynchronizeGpu();
  const std::lock_guard lock(Memories().mutex);
  auto& blocks = Memories().blocks;
  blocks.at(static_cast<std::byte*>(address)) =
      blocks.extract(static_cast<std::byte*>(other)).mapped();
  return 0;
}

// Makes an allocation like those of expandable segments.
EMA_DOUBLE_EXPORT ema_double_forbid_export(void* address) {
  const std::lock_guard lock(Memories().mutex);
  Memories().blocks.at(static_cast<std::byte*>(address)).exportable = false;
  return 0;
}

}  // namespace ema::cuda
