#include "client/python/binding/tensor_reader.h"

#include <nanobind/ndarray.h>

#include <array>
#include <bit>

#include "client/python/binding/objects.h"

namespace ema::python {
namespace {

// The start of DLPack's DLPackExchangeAPI. Every major version has the first three members.
struct Exchange {
  uint32_t major;
  uint32_t minor;
  const Exchange* previous;
  std::array<void*, 3> owning_functions;
  int (*dltensor_from_py_object_no_sync)(void* tensor, nb::dlpack::dltensor* view);
};

// Version 1, or null.
const Exchange* ExchangeOf(nb::handle tensor_type) {
  const nb::object capsule = nb::getattr(tensor_type, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") == 0) return nullptr;
  const auto* exchange = static_cast<const Exchange*>(nb::borrow<nb::capsule>(capsule).data());
  while (exchange != nullptr && exchange->major != 1) exchange = exchange->previous;
  return exchange;
}

bool AppendNumbers(const nb::object& tuple, std::vector<int64_t>& record) {
  if (!tuple.is_valid() || !nb::isinstance<nb::tuple>(tuple)) return false;
  record.push_back(static_cast<int64_t>(nb::len(tuple)));
  for (const nb::handle number : nb::borrow<nb::tuple>(tuple)) {
    if (!nb::try_cast(number, record.emplace_back())) return false;
  }
  return true;
}

}  // namespace

TensorReader::TensorReader(nb::handle tensor_type)
    : data_ptr_(Interned("data_ptr")),
      dtype_(Interned("dtype")),
      shape_(Interned("shape")),
      stride_(Interned("stride")),
      version_(Interned("_version")) {
  if (const Exchange* exchange = ExchangeOf(tensor_type)) {
    view_ = exchange->dltensor_from_py_object_no_sync;
  }
}

bool TensorReader::View(nb::handle tensor, nb::dlpack::dltensor& view) const {
  if (view_ == nullptr) return false;
  if (view_(tensor.ptr(), &view) == 0) return true;
  PyErr_Clear();
  return false;
}

bool TensorReader::Describe(nb::handle tensor, std::vector<int64_t>& record) const {
  if (const TensorFields* fields = FieldsOf(tensor)) {
    record.push_back(Number(fields->storage->data));
    record.push_back(fields->offset);
    record.push_back(static_cast<int64_t>(fields->dimensions << 16 | fields->dtype));
    for (size_t i = 0; i < fields->dimensions; ++i) {
      record.push_back(fields->shape[i]);
      record.push_back(fields->strides[i]);
    }
    return true;
  }
  if (nb::dlpack::dltensor view; View(tensor, view)) {
    record.insert(record.end(), {Number(view.data) + static_cast<int64_t>(view.byte_offset),
                                 std::bit_cast<int32_t>(view.dtype), view.ndim});
    record.insert(record.end(), view.shape, view.shape + view.ndim);
    record.insert(record.end(), view.strides, view.strides + view.ndim);
    return true;
  }
  // Each dtype is one object, which lives for good.
  const nb::object dtype = OrNull(PyObject_GetAttr(tensor.ptr(), dtype_.ptr()));
  record.insert(record.end(), {static_cast<int64_t>(AddressOf(tensor)), Number(dtype.ptr())});
  return AppendNumbers(OrNull(PyObject_GetAttr(tensor.ptr(), shape_.ptr())), record) &&
         AppendNumbers(OrNull(PyObject_CallMethodNoArgs(tensor.ptr(), stride_.ptr())), record);
}

uint64_t TensorReader::AddressOf(nb::handle tensor) const {
  const TensorFields* fields = FieldsOf(tensor);
  if (fields != nullptr && fields->offset == 0 && fields->elements > 0) {
    return Number(fields->storage->data);
  }
  if (nb::dlpack::dltensor view; View(tensor, view)) return Number(view.data) + view.byte_offset;
  const nb::object address = OrNull(PyObject_CallMethodNoArgs(tensor.ptr(), data_ptr_.ptr()));
  uint64_t number = 0;
  return address.is_valid() && nb::try_cast(address, number) ? number : 0;
}

int64_t TensorReader::VersionOf(nb::handle tensor) const {
  if (const TensorFields* fields = FieldsOf(tensor)) {
    return fields->writes == nullptr ? 0 : fields->writes->count.load();
  }
  const nb::object version = OrNull(PyObject_GetAttr(tensor.ptr(), version_.ptr()));
  return version.is_valid() ? nb::cast<int64_t>(version) : 0;
}

}  // namespace ema::python
