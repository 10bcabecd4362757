// Reads a tensor's fields where LibTorch keeps them. After a training step, that takes a fraction
// of the time that PyTorch's own code does, most of which is spent fetching that code.

#ifndef EMA_CLIENT_PYTHON_BINDING_TENSOR_FIELDS_H_
#define EMA_CLIENT_PYTHON_BINDING_TENSOR_FIELDS_H_

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "client/python/binding/boundary.h"

namespace ema::python {

// The start of c10::TensorImpl, and of the objects that it points to. They are never written.
struct TensorFields {
  static constexpr size_t kMostDimensions = 5;  // With more, the sizes are elsewhere.

  struct Counted {
    const void* type;
    uint64_t references;
  };
  struct Storage {
    Counted base;
    const std::byte* data;
  };
  struct Writes {
    Counted base;
    std::atomic<uint32_t> count;
  };

  Counted base;
  const Storage* storage;
  const void* autograd;
  const void* extra;     // Names or symbolic sizes.
  const Writes* writes;  // Null if it was made in inference mode.
  std::array<const void*, 2> python;
  size_t dimensions;
  std::array<int64_t, kMostDimensions> shape;
  std::array<int64_t, kMostDimensions> strides;
  int64_t offset;
  int64_t elements;
  uint16_t dtype;
};

// Everything needs the GIL.
class FieldFinder {
 public:
  // PyTorch promises no layout. So this tries every field on tensors of its own, and gives nothing
  // unless each is what PyTorch says that it is.
  static std::optional<FieldFinder> Create();

  // Null for anything but a plain, dense tensor or parameter.
  const TensorFields* Find(nb::handle tensor) const {
    const PyTypeObject* type = Py_TYPE(tensor.ptr());
    if (type != types_[0] && type != types_[1]) return nullptr;
    const TensorFields* fields = WordsOf(tensor)[word_];
    const bool plain = fields->base.type == plain_type_ && fields->storage != nullptr &&
                       fields->extra == nullptr &&
                       fields->dimensions <= TensorFields::kMostDimensions;
    return plain ? fields : nullptr;
  }

 private:
  static const TensorFields* const* WordsOf(nb::handle tensor) {
    return reinterpret_cast<const TensorFields* const*>(tensor.ptr());
  }

  bool Agrees(nb::handle tensor) const;

  std::array<const void*, 2> types_{};  // Both live for good.
  size_t word_ = 0;                     // Which of a Python object's points to its fields.
  const void* plain_type_ = nullptr;
};

}  // namespace ema::python

#endif  // EMA_CLIENT_PYTHON_BINDING_TENSOR_FIELDS_H_
