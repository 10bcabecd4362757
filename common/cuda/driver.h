// The narrow seam to CUDA: the few entry points of the driver that the project calls. The driver is
// loaded on first use and declared here, so neither running nor building needs CUDA.

#ifndef EMA_COMMON_CUDA_DRIVER_H_
#define EMA_COMMON_CUDA_DRIVER_H_

#include <array>
#include <cstddef>
#include <cstdint>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace ema::cuda {

// The values are those of cuda.h.
inline constexpr int kOutOfMemory = 2;
inline constexpr int kNotReady = 600;
inline constexpr int kAttributeBufferId = 7;
inline constexpr int kAttributeIpcCapable = 10;
inline constexpr int kCaptureModeRelaxed = 2;
inline constexpr unsigned kEventBlockingSync = 1;
inline constexpr unsigned kEventDisableTiming = 2;
inline constexpr unsigned kIpcLazyPeerAccess = 1;
inline constexpr unsigned kPinPortable = 1;
inline constexpr unsigned kStreamNonBlocking = 1;

using Uuid = std::array<uint8_t, 16>;
using IpcHandle = std::array<char, 64>;

// Each symbol with its parameters. All return a CUresult. Handles are void*, and so are device
// addresses, which a 64-bit ABI passes as it does the integers that cuda.h declares.
#define EMA_CUDA_ENTRY_POINTS(X)                                                                 \
  X(cuInit, unsigned)                                                                            \
  X(cuDriverGetVersion, int*)                                                                    \
  X(cuGetErrorString, int, const char**)                                                         \
  X(cuDeviceGetCount, int*)                                                                      \
  X(cuDeviceGet, int*, int)                                                                      \
  X(cuDeviceGetUuid_v2, Uuid*, int)                                                              \
  X(cuDevicePrimaryCtxRetain, void**, int)                                                       \
  X(cuCtxPushCurrent_v2, void*)                                                                  \
  X(cuCtxPopCurrent_v2, void**)                                                                  \
  X(cuThreadExchangeStreamCaptureMode, int*)                                                     \
  X(cuMemGetInfo_v2, size_t*, size_t*)                                                           \
  X(cuMemAlloc_v2, void**, size_t)                                                               \
  X(cuMemFree_v2, void*)                                                                         \
  X(cuMemGetAddressRange_v2, void**, size_t*, const void*)                                       \
  X(cuMemHostRegister_v2, void*, size_t, unsigned)                                               \
  X(cuMemHostUnregister, void*)                                                                  \
  X(cuPointerGetAttribute, void*, int, const void*)                                              \
  X(cuIpcGetMemHandle, IpcHandle*, const void*)                                                  \
  X(cuIpcOpenMemHandle_v2, void**, IpcHandle, unsigned)                                          \
  X(cuIpcCloseMemHandle, void*)                                                                  \
  X(cuMemcpyHtoDAsync_v2, void*, const void*, size_t, void*)                                     \
  X(cuMemcpyDtoHAsync_v2, void*, const void*, size_t, void*)                                     \
  X(cuMemcpyDtoDAsync_v2, void*, const void*, size_t, void*)                                     \
  X(cuStreamCreate, void**, unsigned)                                                            \
  X(cuStreamDestroy_v2, void*)                                                                   \
  X(cuStreamIsCapturing, void*, int*)                                                            \
  X(cuStreamWaitEvent, void*, void*, unsigned)                                                   \
  X(cuEventCreate, void**, unsigned)                                                             \
  X(cuEventDestroy_v2, void*)                                                                    \
  X(cuEventRecord, void*, void*)                                                                 \
  X(cuEventQuery, void*)                                                                         \
  X(cuEventElapsedTime, float*, void*, void*)                                                    \
  X(cuEventSynchronize, void*)                                                                   \
  X(cuModuleLoadData, void**, const void*)                                                       \
  X(cuModuleGetFunction, void**, void*, const char*)                                             \
  X(cuLaunchKernel, void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
    void*, void**, void**)

struct Driver {
  // The library that $EMA_SIDECAR_LIBCUDA names, or else the system's, initialised. It stays
  // loaded.
  static absl::StatusOr<const Driver*> Load();

  // RESOURCE_EXHAUSTED for a lack of memory, and INTERNAL for any other failure of `action`.
  absl::Status Check(int result, absl::string_view action) const;

  // Whether it is the one that PyTorch and LibTorch use.
  bool is_system = false;

  // NOLINTNEXTLINE(bugprone-macro-parentheses): `name` is being declared.
#define EMA_CUDA_MEMBER(name, ...) int (*name)(__VA_ARGS__) = nullptr;
  EMA_CUDA_ENTRY_POINTS(EMA_CUDA_MEMBER)
#undef EMA_CUDA_MEMBER
};

}  // namespace ema::cuda

#endif  // EMA_COMMON_CUDA_DRIVER_H_
