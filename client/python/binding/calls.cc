#include "client/python/binding/calls.h"

#include <optional>

namespace ema::python {
namespace {

// The members of a caller's state. As a tuple, that is known to the garbage collector.
enum Member : uint8_t { kLock, kAcquire, kRelease, kInCall, kInbox, kPassOn };

PyObject* Call(PyObject* state, PyObject* const* arguments, Py_ssize_t count) {
  const auto member = [&](Member index) { return PyTuple_GET_ITEM(state, index); };
  if (count == 0) return PyErr_Format(PyExc_TypeError, "there is no function to call");
  if (!nb::steal(PyObject_CallNoArgs(member(kAcquire))).is_valid()) return nullptr;

  // As in a `finally`, a later exception takes the place of an earlier one, which is its context.
  std::optional<nb::python_error> raised;
  const auto keep = [&](PyObject* result) {
    if (result != nullptr) return nb::steal(result);
    nb::python_error error;
    if (raised && !raised->value().is(error.value())) {
      PyException_SetContext(error.value().ptr(), raised->value().inc_ref().ptr());
    }
    raised.emplace(std::move(error));
    return nb::object();
  };
  nb::object result =
      keep(PySet_Add(member(kInCall), member(kLock)) == 0
               ? PyObject_Vectorcall(arguments[0], arguments + 1, count - 1, nullptr)
               : nullptr);
  PySet_Discard(member(kInCall), member(kLock));
  if (!nb::inst_ptr<Inbox>(member(kInbox))->notices->empty()) {
    keep(PyObject_CallOneArg(member(kPassOn), member(kInbox)));
  }
  keep(PyObject_CallNoArgs(member(kRelease)));
  if (!raised) return result.release().ptr();
  raised->restore();
  return nullptr;
}

}  // namespace

nb::object Caller(nb::handle lock, const nb::set& in_call, nb::handle_t<Inbox> inbox,
                  const nb::callable& pass_on) {
  static PyMethodDef call = {"call",
                             reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(Call)),
                             METH_FASTCALL, nullptr};
  const nb::tuple state =
      nb::make_tuple(lock, lock.attr("acquire"), lock.attr("release"), in_call, inbox, pass_on);
  return nb::steal(PyCFunction_New(&call, state.ptr()));
}

}  // namespace ema::python
