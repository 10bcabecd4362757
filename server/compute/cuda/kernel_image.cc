#include "server/compute/cuda/kernel_image.h"

#ifdef EMA_KERNEL_IMAGE
asm(R"(
  .pushsection .rodata
  .balign 16
ema_kernel_image:
  .incbin ")" EMA_KERNEL_IMAGE R"("
  .popsection
)");
extern "C" __attribute__((visibility("hidden"))) const char ema_kernel_image[];
#else
constexpr const char* ema_kernel_image = nullptr;
#define EMA_KERNEL_CUDA 0
#endif

const void* ema::GpuKernelImage() { return ema_kernel_image; }

int ema::GpuKernelCudaRelease() { return EMA_KERNEL_CUDA; }
