#include "client/python/binding/boundary.h"

#include <pthread.h>

#include <array>
#include <exception>

#include "common/base/release.h"
#include "common/base/text.h"

namespace ema::python {
namespace {

thread_local std::exception_ptr kept_exception;
pthread_t main_thread;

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

void Check(const absl::Status& status) {
  if (kept_exception) std::rethrow_exception(std::exchange(kept_exception, nullptr));
  if (status.ok()) return;
  const std::string code = absl::StatusCodeToString(status.code());
  const nb::object kind = nb::module_::import_("ema_sidecar._errors").attr("kind_of")(code.c_str());
  const std::string text = Printable(status.message());
  const nb::bytes message(text.data(), text.size());
  PyErr_SetObject(kind.ptr(), message.attr("decode")("utf-8", "replace").ptr());
  throw nb::python_error();
}

absl::Status InPython(absl::FunctionRef<void()> code) {
  const nb::gil_scoped_acquire acquired;
  try {
    code();
  } catch (const std::exception& /*error*/) {
    if (!kept_exception) kept_exception = std::current_exception();
    return absl::CancelledError("Python raised an exception");
  }
  return absl::OkStatus();
}

ClientOptions InterruptibleOptions(std::string address, double timeout) {
  return {std::move(address), timeout, [] {
            // Python runs handlers on its main thread alone.
            if (pthread_equal(pthread_self(), main_thread) == 0 || Py_IsInitialized() == 0) {
              return absl::OkStatus();
            }
            return InPython([] {
              if (PyErr_CheckSignals() != 0) throw nb::python_error();
            });
          }};
}

}  // namespace ema::python

NB_MODULE(_native, module) {  // NOLINT(performance-unnecessary-value-param)
  namespace nb = nanobind;
  // Open trackers outlive the interpreter on purpose, to report how the process ended.
  nb::set_leak_warnings(false);
  ema::python::main_thread =
      nb::cast<pthread_t>(nb::module_::import_("threading").attr("main_thread")().attr("ident"));
  module.attr("version") = ema::Release();
  ema::python::BindMemory(module);
  ema::python::BindCompletion(module);
  ema::python::BindSchedules(module);
  ema::python::BindClient(module);
  ema::python::BindTracker(module);
}
