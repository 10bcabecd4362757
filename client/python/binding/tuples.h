// Tensors cross the boundary as plain tuples. ema_sidecar/_native.pyi names their fields.

#ifndef EMA_CLIENT_PYTHON_BINDING_TUPLES_H_
#define EMA_CLIENT_PYTHON_BINDING_TUPLES_H_

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

#include "client/python/binding/boundary.h"
#include "common/tensor/tensor.h"

namespace ema::python {

// A name, a dtype's name and size, a shape, and a part's whole shape, start and flatness.
using Numbers = std::vector<int64_t>;
using PartTuple = std::tuple<Numbers, Numbers, bool>;
using SpecTuple = std::tuple<std::string, std::string, int64_t, Numbers, std::optional<PartTuple>>;

inline TensorSpec ToSpec(const SpecTuple& tuple) {
  const auto& [name, dtype, element_size, shape, part] = tuple;
  TensorSpec spec{.name = name, .shape = shape};
  spec.SetDtype(dtype, element_size);
  if (part) spec.part = std::make_from_tuple<Part>(*part);
  return spec;
}

// With a rule that suits every dtype.
inline Manifest ToManifest(const std::vector<SpecTuple>& tuples) {
  Manifest manifest;
  manifest.reserve(tuples.size());
  for (const SpecTuple& tuple : tuples) manifest.emplace_back(ToSpec(tuple)).rule = Rule::kCopy;
  return manifest;
}

inline std::byte* ToPointer(uintptr_t address) {
  return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace ema::python

#endif  // EMA_CLIENT_PYTHON_BINDING_TUPLES_H_
