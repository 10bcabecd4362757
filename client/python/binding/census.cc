#include "client/python/binding/census.h"

#include <dlpack.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <bit>

namespace ema::python {
namespace {

int64_t Number(const void* pointer) { return reinterpret_cast<intptr_t>(pointer); }

const DLPackExchangeAPI* DlpackOf(nb::handle tensor_type) {
  const nb::object capsule = tensor_type.attr("__dlpack_c_exchange_api__");
  auto* header = static_cast<const DLPackExchangeAPIHeader*>(
      PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (header == nullptr) throw nb::python_error();
  while (header != nullptr && header->version.major != DLPACK_MAJOR_VERSION) {
    header = header->prev_api;
  }
  const auto* api = reinterpret_cast<const DLPackExchangeAPI*>(header);
  if (api == nullptr || api->dltensor_from_py_object_no_sync == nullptr) {
    throw nb::import_error("this PyTorch does not offer version 1 of DLPack's C interface");
  }
  return api;
}

// Null instead of an exception.
nb::object OrNull(PyObject* result) {
  if (result == nullptr) PyErr_Clear();
  return nb::steal(result);
}

}  // namespace

Census::Census(nb::handle scan)
    : tensor_type_(nb::module_::import_("torch").attr("Tensor")),
      requires_grad_(nb::steal(PyUnicode_InternFromString("requires_grad"))),
      version_(nb::steal(PyUnicode_InternFromString("_version"))),
      containers_(nb::cast<std::vector<nb::object>>(scan.attr("containers"))),
      lists_(nb::cast<Pairs>(scan.attr("lists"))),
      tensors_(nb::cast<std::vector<nb::object>>(scan.attr("tensors"))),
      frozen_(nb::cast<std::vector<nb::object>>(scan.attr("frozen"))),
      places_(nb::cast<Pairs>(scan.attr("places"))) {
  dlpack_ = DlpackOf(tensor_type_);
  comparable_ = nb::cast<bool>(scan.attr("repeatable")) && Take(record_, &members_);
}

bool Census::IsCurrent() {
  scratch_.clear();
  return comparable_ && Take(scratch_, nullptr) && scratch_ == record_;
}

bool Census::Take(std::vector<int64_t>& record, std::vector<nb::object>* members) const {
  const auto note = [&](PyObject* key, PyObject* value) {
    record.push_back(Number(key));
    record.push_back(Number(value));
    if (members != nullptr) members->insert(members->end(), {nb::borrow(key), nb::borrow(value)});
  };
  for (const nb::object& container : containers_) {
    const nb::object dict =
        PyDict_Check(container.ptr())
            ? container
            : nb::handle(reinterpret_cast<PyObject*>(&PyDict_Type))(container.attr("items")());
    record.push_back(PyDict_GET_SIZE(dict.ptr()));
    if (record.back() == 0) continue;
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    for (Py_ssize_t at = 0; PyDict_Next(dict.ptr(), &at, &key, &value) != 0;) note(key, value);
  }
  for (const auto& [owner, name] : lists_) record.push_back(nb::len(nb::getattr(owner, name)));
  for (const nb::object& tensor : frozen_) {
    record.push_back(Number(nb::getattr(tensor, requires_grad_).ptr()));
  }
  for (const nb::object& tensor : tensors_) {
    DLTensor view;
    if (dlpack_->dltensor_from_py_object_no_sync(tensor.ptr(), &view) != 0) {
      PyErr_Clear();  // DLPack has no name for a few dtypes.
      return false;
    }
    record.insert(record.end(), {Number(view.data) + static_cast<int64_t>(view.byte_offset),
                                 std::bit_cast<int32_t>(view.dtype), view.ndim});
    record.insert(record.end(), view.shape, view.shape + view.ndim);
    record.insert(record.end(), view.strides, view.strides + view.ndim);
  }
  return true;
}

Stamp Census::StampOf(size_t index) const {
  const auto& [container, key] = places_[index];
  const nb::object tensor = OrNull(PyObject_GetItem(container.ptr(), key.ptr()));
  if (!tensor.is_valid() ||
      !PyObject_TypeCheck(tensor.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type_.ptr()))) {
    return {};
  }
  Stamp stamp;
  if (DLTensor view; dlpack_->dltensor_from_py_object_no_sync(tensor.ptr(), &view) == 0) {
    stamp.address = Number(view.data) + view.byte_offset;
  } else {
    PyErr_Clear();
  }
  // A tensor that was made in inference mode does not count its writes.
  const nb::object version = OrNull(PyObject_GetAttr(tensor.ptr(), version_.ptr()));
  if (version.is_valid()) stamp.version = nb::cast<int64_t>(version);
  return stamp;
}

}  // namespace ema::python
