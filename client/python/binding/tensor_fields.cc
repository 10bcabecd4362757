#include "client/python/binding/tensor_fields.h"

#include <algorithm>
#include <set>
#include <span>

#include "client/python/binding/objects.h"
#include "client/python/binding/tuples.h"

namespace ema::python {

std::optional<FieldFinder> FieldFinder::Create() {
  const nb::module_ torch = nb::module_::import_("torch");
  const auto probes =
      nb::cast<nb::list>(nb::module_::import_("ema_sidecar._torch._releases").attr("probes")());
  FieldFinder finder;
  finder.types_ = {torch.attr("Tensor").ptr(), torch.attr("nn").attr("Parameter").ptr()};

  const nb::object first = probes[0];
  const auto* fields =
      reinterpret_cast<const TensorFields*>(ToPointer(nb::cast<uintptr_t>(first.attr("_cdata"))));
  const std::span words(WordsOf(first), Py_TYPE(first.ptr())->tp_basicsize / sizeof(void*));
  finder.word_ = std::ranges::find(words, fields) - words.begin();
  if (finder.word_ == words.size()) return std::nullopt;
  finder.plain_type_ = fields->base.type;

  std::set<uint16_t> dtypes;
  for (const nb::handle probe : probes) {
    if (!finder.Agrees(probe)) return std::nullopt;
    dtypes.insert(finder.Find(probe)->dtype);
  }
  return dtypes.size() == probes.size() ? std::optional(finder) : std::nullopt;
}

bool FieldFinder::Agrees(nb::handle tensor) const {
  const auto number = [](nb::handle value) { return nb::cast<int64_t>(value); };
  if (Number(WordsOf(tensor)[word_]) != number(tensor.attr("_cdata"))) return false;
  const TensorFields* fields = Find(tensor);
  if (fields == nullptr) return false;
  const auto same = [&](std::span<const int64_t> numbers, nb::handle tuple) {
    return std::ranges::equal(numbers.first(fields->dimensions), nb::cast<Numbers>(tuple));
  };
  const nb::object storage = tensor.attr("untyped_storage")();
  // A pointer is followed only once the fields on both sides of it are found in their places.
  return Number(fields->storage) == number(storage.attr("_cdata")) &&
         same(fields->shape, tensor.attr("shape")) &&
         same(fields->strides, tensor.attr("stride")()) &&
         fields->offset == number(tensor.attr("storage_offset")()) &&
         fields->elements == number(tensor.attr("numel")()) &&
         Number(fields->storage->data) == number(storage.attr("data_ptr")()) &&
         fields->writes != nullptr && fields->writes->count == number(tensor.attr("_version"));
}

}  // namespace ema::python
