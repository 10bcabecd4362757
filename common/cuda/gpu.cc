#include "common/cuda/gpu.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "common/base/status.h"

namespace ema::cuda {
namespace {

constexpr absl::string_view kUuidPrefix = "GPU-";
constexpr absl::string_view kMigPrefix = "MIG-";

bool IsUuid(absl::string_view device) {
  return absl::StartsWith(device, kUuidPrefix) || absl::StartsWith(device, kMigPrefix);
}

// -1 unless `device` is "cuda" or "cuda:N".
int OrdinalIn(absl::string_view device) {
  if (device == "cuda") return 0;
  int ordinal = 0;
  const bool valid = absl::ConsumePrefix(&device, "cuda:") &&
                     std::all_of(device.begin(), device.end(), absl::ascii_isdigit) &&
                     absl::SimpleAtoi(device, &ordinal);
  return valid ? ordinal : -1;
}

absl::StatusOr<std::string> UuidOf(const Driver& driver, int ordinal) {
  int device = 0;
  Uuid uuid{};
  EMA_RETURN_IF_ERROR(driver.Check(driver.cuDeviceGet(&device, ordinal), "find the GPU"));
  EMA_RETURN_IF_ERROR(driver.Check(driver.cuDeviceGetUuid_v2(&uuid, device), "name the GPU"));
  std::string text(kUuidPrefix);
  for (size_t i = 0; i < uuid.size(); ++i) {
    absl::StrAppendFormat(&text, "%s%02x", i >= 4 && i <= 10 && i % 2 == 0 ? "-" : "", uuid[i]);
  }
  return text;
}

}  // namespace

bool NamesGpu(absl::string_view device) { return OrdinalIn(device) >= 0 || IsUuid(device); }

absl::StatusOr<GpuId> FindGpu(absl::string_view device) {
  if (!NamesGpu(device)) return InvalidError("a device is cpu, cuda, cuda:N or a UUID");
  EMA_ASSIGN_OR_RETURN(const Driver* driver, Driver::Load());
  int count = 0;
  EMA_RETURN_IF_ERROR(driver->Check(driver->cuDeviceGetCount(&count), "count the GPUs"));
  std::string seen;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    EMA_ASSIGN_OR_RETURN(const std::string uuid, UuidOf(*driver, ordinal));
    const bool same_uuid =
        IsUuid(device) && device.substr(kUuidPrefix.size()) == uuid.substr(kUuidPrefix.size());
    if (ordinal == OrdinalIn(device) || same_uuid) return GpuId{ordinal, uuid};
    absl::StrAppend(&seen, ordinal == 0 ? "" : ", ", "cuda:", ordinal, " (", uuid, ")");
  }
  return InvalidError(count == 0 ? "no GPU is visible" : "the visible GPUs are ", seen);
}

absl::StatusOr<Gpu> Gpu::Open(int ordinal) {
  EMA_ASSIGN_OR_RETURN(const Driver* driver, Driver::Load());
  int device = 0;
  void* context = nullptr;
  EMA_RETURN_IF_ERROR(driver->Check(driver->cuDeviceGet(&device, ordinal), "find the GPU"));
  EMA_RETURN_IF_ERROR(
      driver->Check(driver->cuDevicePrimaryCtxRetain(&context, device), "create a context"));
  return Gpu(driver, context);
}

// In any mode but the relaxed one, a call would spoil a CUDA graph that another thread is
// capturing.
template <class Function, class... Arguments>
int Gpu::Call(Function Driver::* function, Arguments... arguments) const {
  if (const int result = driver_->cuCtxPushCurrent_v2(context_); result != 0) return result;
  int mode = kCaptureModeRelaxed;
  driver_->cuThreadExchangeStreamCaptureMode(&mode);
  const int result = (driver_->*function)(arguments...);
  driver_->cuThreadExchangeStreamCaptureMode(&mode);
  void* popped = nullptr;
  driver_->cuCtxPopCurrent_v2(&popped);
  return result;
}

template <class Function, class... Arguments>
absl::Status Gpu::Try(absl::string_view action, Function Driver::* function,
                      Arguments... arguments) const {
  return driver_->Check(Call(function, arguments...), action);
}

template <class T>
std::shared_ptr<T> Gpu::Own(void* resource, int (*Driver::*release)(void*)) const {
  return {static_cast<T*>(resource),
          [gpu = *this, release](T* owned) { gpu.Call(release, owned); }};
}

absl::StatusOr<int64_t> Gpu::FreeBytes() const {
  size_t free = 0;
  size_t total = 0;
  EMA_RETURN_IF_ERROR(Try("measure free memory", &Driver::cuMemGetInfo_v2, &free, &total));
  return free;
}

absl::StatusOr<Memory> Gpu::Allocate(int64_t bytes) const {
  void* data = nullptr;
  EMA_RETURN_IF_ERROR(Try(absl::StrCat("allocate ", bytes, " bytes"), &Driver::cuMemAlloc_v2, &data,
                          std::max<int64_t>(bytes, 1)));
  return Own<std::byte>(data, &Driver::cuMemFree_v2);
}

absl::StatusOr<Handle> Gpu::Pin(std::byte* host, int64_t bytes) const {
  EMA_RETURN_IF_ERROR(Try(absl::StrCat("pin ", bytes, " bytes of host memory"),
                          &Driver::cuMemHostRegister_v2, host, bytes, kPinPortable));
  return Own<void>(host, &Driver::cuMemHostUnregister);
}

absl::StatusOr<Range> Gpu::AllocationOf(const std::byte* address) const {
  void* base = nullptr;
  size_t size = 0;
  EMA_RETURN_IF_ERROR(
      Try("find an allocation", &Driver::cuMemGetAddressRange_v2, &base, &size, address));
  return Range{static_cast<const std::byte*>(base), static_cast<int64_t>(size)};
}

absl::StatusOr<uint64_t> Gpu::AllocationId(const std::byte* address) const {
  uint64_t id = 0;
  EMA_RETURN_IF_ERROR(
      Try("find an allocation", &Driver::cuPointerGetAttribute, &id, kAttributeBufferId, address));
  return id;
}

bool Gpu::CanExport(const std::byte* address) const {
  uint64_t capable = 0;
  return Call(&Driver::cuPointerGetAttribute, &capable, kAttributeIpcCapable, address) == 0 &&
         capable != 0;
}

absl::StatusOr<IpcHandle> Gpu::Export(const std::byte* base) const {
  IpcHandle handle{};
  EMA_RETURN_IF_ERROR(Try("export memory", &Driver::cuIpcGetMemHandle, &handle, base));
  return handle;
}

absl::StatusOr<Memory> Gpu::Import(const IpcHandle& handle) const {
  void* data = nullptr;
  EMA_RETURN_IF_ERROR(
      Try("open an IPC handle", &Driver::cuIpcOpenMemHandle_v2, &data, handle, kIpcLazyPeerAccess));
  return Own<std::byte>(data, &Driver::cuIpcCloseMemHandle);
}

absl::StatusOr<Handle> Gpu::NewStream() const {
  void* stream = nullptr;
  EMA_RETURN_IF_ERROR(Try("create a stream", &Driver::cuStreamCreate, &stream, kStreamNonBlocking));
  return Own<void>(stream, &Driver::cuStreamDestroy_v2);
}

absl::StatusOr<Handle> Gpu::CreateEvent(unsigned flags) const {
  void* event = nullptr;
  EMA_RETURN_IF_ERROR(Try("create an event", &Driver::cuEventCreate, &event, flags));
  return Own<void>(event, &Driver::cuEventDestroy_v2);
}

absl::StatusOr<Handle> Gpu::NewEvent() const {
  return CreateEvent(kEventBlockingSync | kEventDisableTiming);
}

absl::StatusOr<Handle> Gpu::NewTimedEvent() const { return CreateEvent(0); }

absl::Status Gpu::Copy(Direction direction, std::byte* to, const std::byte* from, int64_t bytes,
                       Stream stream) const {
  if (bytes == 0) return absl::OkStatus();
  const auto function = direction == Direction::kToGpu    ? &Driver::cuMemcpyHtoDAsync_v2
                        : direction == Direction::kToHost ? &Driver::cuMemcpyDtoHAsync_v2
                                                          : &Driver::cuMemcpyDtoDAsync_v2;
  return Try("copy", function, to, from, bytes, stream);
}

absl::Status Gpu::Record(const Handle& event, Stream stream) const {
  return Try("record an event", &Driver::cuEventRecord, event.get(), stream);
}

absl::Status Gpu::MakeWait(Stream stream, const Handle& event) const {
  return Try("order two streams", &Driver::cuStreamWaitEvent, stream, event.get(), 0);
}

absl::Status Gpu::Launch(void* kernel, int64_t blocks, int threads, void* argument,
                         Stream stream) const {
  return Try("launch a kernel", &Driver::cuLaunchKernel, kernel, blocks, 1, 1, threads, 1, 1, 0,
             stream, &argument, nullptr);
}

absl::StatusOr<bool> Gpu::IsCapturing(Stream stream) const {
  int state = 0;
  EMA_RETURN_IF_ERROR(Try("look at the stream", &Driver::cuStreamIsCapturing, stream, &state));
  return state != 0;
}

absl::StatusOr<bool> Gpu::IsDone(const Handle& event) const {
  const int result = Call(&Driver::cuEventQuery, event.get());
  if (result == kNotReady) return false;
  EMA_RETURN_IF_ERROR(driver_->Check(result, "finish its work"));
  return true;
}

absl::StatusOr<double> Gpu::SecondsBetween(const Handle& first, const Handle& second) const {
  float milliseconds = 0;
  EMA_RETURN_IF_ERROR(
      Try("time its work", &Driver::cuEventElapsedTime, &milliseconds, first.get(), second.get()));
  return milliseconds / 1e3;
}

absl::Status Gpu::Wait(const Handle& event) const {
  return Try("finish its work", &Driver::cuEventSynchronize, event.get());
}

absl::Status Gpu::Finish(Stream stream, const Handle& event) const {
  EMA_RETURN_IF_ERROR(Record(event, stream));
  return Wait(event);
}

absl::StatusOr<void*> Gpu::LoadModule(const void* image, int release) const {
  int version = 0;
  EMA_RETURN_IF_ERROR(Try("tell its version", &Driver::cuDriverGetVersion, &version));
  if (version / 1000 < release) {
    return InvalidError(
        "this emad's kernels need a driver for CUDA ", release, ", and this one is for ",
        version / 1000, ".", version % 1000 / 10,
        "; the wheel of scripts/wheel runs on drivers for CUDA 12.0 (525) and later, "
        "and shadow_device=\"cpu\" needs no kernels");
  }
  void* module = nullptr;
  EMA_RETURN_IF_ERROR(Try("load the kernels", &Driver::cuModuleLoadData, &module, image));
  return module;
}

absl::StatusOr<void*> Gpu::FindKernel(void* module, const char* name) const {
  void* kernel = nullptr;
  EMA_RETURN_IF_ERROR(Try("find a kernel", &Driver::cuModuleGetFunction, &kernel, module, name));
  return kernel;
}

}  // namespace ema::cuda
