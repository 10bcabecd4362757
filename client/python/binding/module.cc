// The extension's entry.

#include <array>

#include "client/python/binding/boundary.h"
#include "common/base/release.h"

namespace ema::python {
namespace {

int GetBuffer(PyObject* self, Py_buffer* view, int flags) {
  const Mapping& mapping = *nb::inst_ptr<Memory>(self)->mapping;
  return PyBuffer_FillInfo(view, self, mapping.data(), mapping.size(), /*readonly=*/0, flags);
}

void BindMemory(nb::module_& module) {
  static std::array<PyType_Slot, 2> slots = {
      {{Py_bf_getbuffer, reinterpret_cast<void*>(GetBuffer)}, {0, nullptr}}};
  [[maybe_unused]] const nb::class_<Memory> type(module, "Memory", nb::type_slots(slots.data()));
}

}  // namespace
}  // namespace ema::python

NB_MODULE(_native, module) {  // NOLINT(performance-unnecessary-value-param)
  // Open trackers outlive the interpreter on purpose, to report how the process ended.
  nanobind::set_leak_warnings(false);
  ema::python::NoteMainThread();
  module.attr("version") = ema::Release();
  ema::python::BindMemory(module);
  ema::python::BindCompletion(module);
  ema::python::BindHashing(module);
  ema::python::BindSchedules(module);
  ema::python::BindClient(module);
  ema::python::BindFiles(module);
  ema::python::BindTracker(module);
}
