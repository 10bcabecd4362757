#ifndef EMA_SERVER_COMPUTE_CUDA_KERNEL_IMAGE_H_
#define EMA_SERVER_COMPUTE_CUDA_KERNEL_IMAGE_H_

namespace ema {

// What nvcc made of kernel.cu, for the driver to load. Null in a build without nvcc.
const void* GpuKernelImage();

// That nvcc's major release. The image loads on any driver for that release of CUDA or a later one.
int GpuKernelCudaRelease();

}  // namespace ema

#endif  // EMA_SERVER_COMPUTE_CUDA_KERNEL_IMAGE_H_
