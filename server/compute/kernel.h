// The loops over weights on one CPU thread, in the widest instruction set that the CPU has.

#ifndef EMA_SERVER_COMPUTE_KERNEL_H_
#define EMA_SERVER_COMPUTE_KERNEL_H_

#include <cstddef>
#include <cstdint>

#include "common/tensor/dtype.h"

namespace ema {

struct KernelArgs {
  const std::byte* weights;
  Dtype weights_dtype;  // A real float type.
  const std::byte* from;
  std::byte* to;
  Dtype shadow_dtype;  // Of `from` and `to`: kFloat32 or kFloat64.
  int64_t count;
  double rate;
  // Stores go around the cache where `to` is aligned. Call FlushKernelStores afterwards.
  bool bypass_cache = false;
};

struct KernelResult {
  bool finite;              // Whether every weight is finite in the shadow's type.
  double squared_distance;  // The sum of (weights - to)^2.
};

// to = from + rate * (weights - from), where `from` is finite. At rate 1 it is not read, and `to`
// gets the weights exactly. An element's result does not depend on where a range is cut.
KernelResult RunKernel(const KernelArgs& args);

// Makes this thread's stores that bypassed the cache visible to other threads.
void FlushKernelStores();

// Whether every value of the real float type `dtype` is finite, also in a shadow of type `shadow`.
bool KernelAllFinite(const std::byte* data, Dtype dtype, int64_t count,
                     Dtype shadow = Dtype::kFloat64);

// to += weight * (values - origin), for finite `values` of any real float type. `origin` and `to`
// are of `shadow_dtype`. Where the values equal the origin, nothing changes, however large they
// are.
struct AccumulateArgs {
  const std::byte* values;
  Dtype values_dtype;
  const std::byte* origin;
  std::byte* to;
  Dtype shadow_dtype;
  int64_t count;
  double weight;
};
void KernelAccumulate(const AccumulateArgs& args);

// The largest magnitude among finite values of type kFloat32 or kFloat64.
double KernelLargest(const std::byte* data, Dtype dtype, int64_t count);

// The instruction set in use, such as "AVX2".
const char* KernelTarget();

}  // namespace ema

#endif  // EMA_SERVER_COMPUTE_KERNEL_H_
