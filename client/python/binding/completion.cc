// Work that an interrupt cannot leave half done. It is here because Python may raise a signal's
// exception between any two of its own instructions, those of a `finally` or an `__exit__` too.

#include <exception>

#include "client/python/binding/boundary.h"

namespace ema::python {
namespace {

// A signal's handler may raise an ordinary exception as well, but only an error keeps coming back.
constexpr int kMostErrors = 2;
// So that work which raises KeyboardInterrupt itself still ends.
constexpr int kMostInterrupts = 1000;

// Calls `work` until it returns, and then raises the first exception that it met, if any.
void Complete(nb::handle work) {
  std::exception_ptr first;
  for (int errors = 0, tries = 0; errors < kMostErrors && tries < kMostInterrupts; ++tries) {
    try {
      work();
      break;
    } catch (const nb::python_error& error) {
      if (!first) first = std::current_exception();
      if (error.matches(PyExc_Exception)) ++errors;
    }
  }
  if (first) std::rethrow_exception(first);
}

// A context that calls `begin`, and completes `undo` at its end or if `begin` has raised.
struct Undoing {
  nb::object begin;
  nb::object undo;

  nb::object UndoIfRaises(nb::handle work) const {
    try {
      return work();
    } catch (const nb::python_error&) {
      Complete(undo);
      throw;
    }
  }

  void Enter() const { UndoIfRaises(begin); }

  // As a `with` block around the call, with no line of Python between that and the undoing.
  nb::object Around(nb::handle work) const {
    Enter();
    nb::object result = UndoIfRaises(work);
    Complete(undo);
    return result;
  }
};

}  // namespace

void BindCompletion(nb::module_& module) {
  module.def("complete", Complete);
  nb::class_<Undoing>(module, "Undoing")
      .def(nb::init<nb::object, nb::object>())
      .def("around", &Undoing::Around)
      .def("__enter__", &Undoing::Enter)
      .def("__exit__", [](const Undoing& self, const nb::args& /*error*/) { Complete(self.undo); });
}

}  // namespace ema::python
