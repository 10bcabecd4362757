#ifndef EMA_CLIENT_PYTHON_BINDING_TENSOR_READER_H_
#define EMA_CLIENT_PYTHON_BINDING_TENSOR_READER_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "client/python/binding/boundary.h"
#include "client/python/binding/tensor_fields.h"

namespace nanobind::dlpack {
struct dltensor;
}

namespace ema::python {

// Reads where and how a PyTorch tensor lies, without linking LibTorch. Everything needs the GIL.
//
// After a training step the caches are cold, and each question to Python is slow. So it reads a
// plain tensor's own fields. For any other, DLPack's C interface answers in one call, and Python is
// asked only in a release that lacks that, and for the few dtypes that it has no name for.
class TensorReader {
 public:
  explicit TensorReader(nb::handle tensor_type);

  // Appends numbers that change with the address, dtype, shape or strides. False if it cannot.
  bool Describe(nb::handle tensor, std::vector<int64_t>& record) const;

  // Of the first element, or 0 if it has none.
  uint64_t AddressOf(nb::handle tensor) const;

  // How many writes PyTorch has counted, or 0 if it counts none, as for an inference tensor.
  int64_t VersionOf(nb::handle tensor) const;

  // Null if they cannot be read.
  const TensorFields* FieldsOf(nb::handle tensor) const {
    return finder_ ? finder_->Find(tensor) : nullptr;
  }

 private:
  bool View(nb::handle tensor, nb::dlpack::dltensor& view) const;

  std::optional<FieldFinder> finder_ = FieldFinder::Create();
  int (*view_)(void* tensor, nb::dlpack::dltensor* view) = nullptr;
  nb::object data_ptr_;
  nb::object dtype_;
  nb::object shape_;
  nb::object stride_;
  nb::object version_;
};

}  // namespace ema::python

#endif  // EMA_CLIENT_PYTHON_BINDING_TENSOR_READER_H_
