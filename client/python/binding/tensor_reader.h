#ifndef EMA_CLIENT_PYTHON_BINDING_TENSOR_READER_H_
#define EMA_CLIENT_PYTHON_BINDING_TENSOR_READER_H_

#include <cstdint>
#include <vector>

#include "client/python/binding/boundary.h"

namespace nanobind::dlpack {
struct dltensor;
}

namespace ema::python {

// Reads where and how a PyTorch tensor lies, without linking LibTorch. Everything needs the GIL.
//
// After a training step the caches are cold, and each question to Python is slow. DLPack's C
// interface answers them all in one call, so Python is asked only in a release that lacks it, and
// for the few dtypes that it has no name for.
class TensorReader {
 public:
  explicit TensorReader(nb::handle tensor_type);

  // Appends numbers that change with the address, dtype, shape or strides. False if it cannot.
  bool Describe(nb::handle tensor, std::vector<int64_t>& record) const;

  // Of the first element, or 0 if it has none.
  uint64_t AddressOf(nb::handle tensor) const;

 private:
  bool View(nb::handle tensor, nb::dlpack::dltensor& view) const;

  int (*view_)(void* tensor, nb::dlpack::dltensor* view) = nullptr;
  nb::object data_ptr_;
  nb::object dtype_;
  nb::object shape_;
  nb::object stride_;
};

}  // namespace ema::python

#endif  // EMA_CLIENT_PYTHON_BINDING_TENSOR_READER_H_
