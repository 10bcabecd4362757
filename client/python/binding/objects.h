// Calls of CPython's that the step's hot path makes, where a failure is no exception.

#ifndef EMA_CLIENT_PYTHON_BINDING_OBJECTS_H_
#define EMA_CLIENT_PYTHON_BINDING_OBJECTS_H_

#include <cstdint>

#include "client/python/binding/boundary.h"

namespace ema::python {

inline nb::object OrNull(PyObject* result) {
  if (result == nullptr) PyErr_Clear();
  return nb::steal(result);
}

inline nb::object Interned(const char* name) { return nb::steal(PyUnicode_InternFromString(name)); }

inline int64_t Number(const void* pointer) { return reinterpret_cast<intptr_t>(pointer); }

}  // namespace ema::python

#endif  // EMA_CLIENT_PYTHON_BINDING_OBJECTS_H_
