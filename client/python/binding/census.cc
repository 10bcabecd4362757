#include "client/python/binding/census.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <unordered_map>

#include "client/python/binding/objects.h"
#include "client/python/binding/tuples.h"

namespace ema::python {
namespace {

// How many items ahead of a walk its memory is fetched.
constexpr size_t kAhead = 8;
// Most of a model's dicts are empty, and a model with adapters has thousands. A tensor that is
// added to one is an error either way, so they are looked at in turn, this many at a time.
constexpr size_t kEmptiesAtOnce = 1024;

void PrefetchLines(const void* start, uintptr_t lines) {
  for (uintptr_t line = 0; start != nullptr && line < lines; ++line) {
    __builtin_prefetch(ToPointer(reinterpret_cast<uintptr_t>(start) + 64 * line));
  }
  asm volatile("");  // Or GCC finds that a call has no effect, and drops it.
}

// A dict's members are found only through the dict, which must have been fetched by now.
void PrefetchMembers(const nb::object& container) {
  if (!PyDict_Check(container.ptr())) return;
  PrefetchLines(reinterpret_cast<PyDictObject*>(container.ptr())->ma_keys, 2);
}

// Visits each index below `count`. `fetch` gets it well before that, and `fetch_more` in between.
void Walk(size_t count, auto fetch, auto fetch_more, auto visit) {
  for (size_t i = 0; i < count + 2 * kAhead; ++i) {
    if (i < count) fetch(i);
    if (i >= kAhead && i - kAhead < count) fetch_more(i - kAhead);
    if (i >= 2 * kAhead) visit(i - 2 * kAhead);
  }
}

const void* NativeObjectOf(const nb::object& wrapper) {
  if (!wrapper.is_valid()) return nullptr;
  const nb::object address = OrNull(PyObject_GetAttrString(wrapper.ptr(), "_cdata"));
  uintptr_t number = 0;
  return address.is_valid() && nb::try_cast(address, number) ? ToPointer(number) : nullptr;
}

}  // namespace

Census::Hints Census::Hints::Of(nb::handle tensor, const TensorReader& reader) {
  if (const TensorFields* fields = reader.FieldsOf(tensor)) {
    return {tensor.ptr(), fields, fields->storage, fields->writes};
  }
  return {tensor.ptr(), NativeObjectOf(nb::borrow(tensor)),
          NativeObjectOf(OrNull(PyObject_CallMethod(tensor.ptr(), "untyped_storage", nullptr)))};
}

void Census::Hints::Prefetch() const {
  PrefetchLines(object, 1);
  PrefetchLines(impl, 4);
  PrefetchLines(storage, 2);
}

Census::Census(nb::handle scan)
    : tensor_type_(nb::module_::import_("torch").attr("Tensor")),
      reader_(tensor_type_),
      requires_grad_(Interned("requires_grad")),
      containers_(nb::cast<std::vector<nb::object>>(scan.attr("containers"))),
      lists_(nb::cast<Pairs>(scan.attr("lists"))),
      tensors_(nb::cast<std::vector<nb::object>>(scan.attr("tensors"))),
      frozen_(nb::cast<std::vector<nb::object>>(scan.attr("frozen"))),
      places_(nb::cast<Pairs>(scan.attr("places"))) {
  std::erase_if(containers_, [&](const nb::object& container) {
    const bool empty = PyDict_Check(container.ptr()) && PyDict_Size(container.ptr()) == 0;
    if (empty) empties_.push_back(container);
    return empty;
  });
  std::unordered_map<const void*, Hints> by_object;
  for (const nb::object& tensor : tensors_) {
    by_object[tensor.ptr()] = tensor_hints_.emplace_back(Hints::Of(tensor, reader_));
  }
  for (const auto& [container, key] : places_) {
    place_hints_.push_back(by_object[OrNull(PyObject_GetItem(container.ptr(), key.ptr())).ptr()]);
  }
  comparable_ = nb::cast<bool>(scan.attr("repeatable")) && Take(record_, &members_);
}

bool Census::IsCurrent() {
  scratch_.clear();
  return comparable_ && NextEmptiesAreEmpty() && Take(scratch_, nullptr) && scratch_ == record_;
}

bool Census::NextEmptiesAreEmpty() {
  Py_ssize_t members = 0;
  for (size_t i = 0; i < std::min(kEmptiesAtOnce, empties_.size()); ++i) {
    members += PyDict_GET_SIZE(empties_[next_empty_].ptr());
    if (++next_empty_ == empties_.size()) next_empty_ = 0;
  }
  return members == 0;
}

bool Census::Take(std::vector<int64_t>& record, std::vector<nb::object>* members) const {
  const auto note = [&](PyObject* key, PyObject* value) {
    record.push_back(Number(key));
    record.push_back(Number(value));
    if (members != nullptr) members->insert(members->end(), {nb::borrow(key), nb::borrow(value)});
  };
  const auto fetch = [&](size_t i) { PrefetchLines(containers_[i].ptr(), 2); };
  const auto fetch_members = [&](size_t i) { PrefetchMembers(containers_[i]); };
  Walk(containers_.size(), fetch, fetch_members, [&](size_t i) {
    const nb::object& container = containers_[i];
    const nb::object dict =
        PyDict_Check(container.ptr())
            ? container
            : nb::handle(reinterpret_cast<PyObject*>(&PyDict_Type))(container.attr("items")());
    record.push_back(PyDict_GET_SIZE(dict.ptr()));
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    for (Py_ssize_t at = 0; PyDict_Next(dict.ptr(), &at, &key, &value) != 0;) note(key, value);
  });
  for (const auto& [owner, name] : lists_) record.push_back(nb::len(nb::getattr(owner, name)));
  for (const nb::object& tensor : frozen_) {
    record.push_back(Number(nb::getattr(tensor, requires_grad_).ptr()));
  }
  for (size_t i = 0; i < tensors_.size(); ++i) {
    if (i + kAhead < tensors_.size()) tensor_hints_[i + kAhead].Prefetch();
    if (!reader_.Describe(tensors_[i], record)) return false;
  }
  return true;
}

std::vector<Stamp> Census::Stamps(const std::vector<size_t>& indices) const {
  std::vector<Stamp> stamps(indices.size());
  const auto fetch = [&](size_t i) {
    const auto& [container, key] = places_[indices[i]];
    PrefetchLines(container.ptr(), 2);
    PrefetchLines(key.ptr(), 1);
    place_hints_[indices[i]].Prefetch();
    PrefetchLines(place_hints_[indices[i]].writes, 1);
  };
  const auto fetch_members = [&](size_t i) { PrefetchMembers(places_[indices[i]].first); };
  Walk(indices.size(), fetch, fetch_members, [&](size_t i) { stamps[i] = StampOf(indices[i]); });
  return stamps;
}

Stamp Census::StampOf(size_t index) const {
  const auto& [container, key] = places_[index];
  const nb::object tensor = OrNull(PyObject_GetItem(container.ptr(), key.ptr()));
  if (!tensor.is_valid() ||
      !PyObject_TypeCheck(tensor.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type_.ptr()))) {
    return {};
  }
  return {reader_.AddressOf(tensor), reader_.VersionOf(tensor)};
}

}  // namespace ema::python
