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
#include "common/tensor.h"

namespace ema::python {

// A name, a dtype's name and size, and a shape.
using SpecTuple = std::tuple<std::string, std::string, int64_t, std::vector<int64_t>>;

inline TensorSpec ToSpec(const SpecTuple& tuple) {
  const auto& [name, dtype, element_size, shape] = tuple;
  TensorSpec spec{.name = name, .shape = shape};
  spec.SetDtype(dtype, element_size);
  return spec;
}

inline std::byte* ToPointer(uintptr_t address) {
  return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace ema::python

#endif  // EMA_CLIENT_PYTHON_BINDING_TUPLES_H_
