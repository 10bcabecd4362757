// Where statuses, exceptions, signals and the GIL cross between C++ and Python.

#ifndef EMA_CLIENT_PYTHON_BINDING_BOUNDARY_H_
#define EMA_CLIENT_PYTHON_BINDING_BOUNDARY_H_

#include <nanobind/nanobind.h>

#include <memory>
#include <string>
#include <type_traits>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "ema/client.h"

namespace ema::python {

namespace nb = nanobind;

// What Python sees of a mapping: a writable buffer that keeps it alive.
struct Memory {
  std::shared_ptr<const Mapping> mapping;
};

// Raises the exception that InPython kept, if there is one, or else that of `status`.
void Check(const absl::Status& status);

// Runs `code` with the GIL. An exception becomes a CANCELLED status, and is kept for Check.
absl::Status InPython(absl::FunctionRef<void()> code);

// Runs `call` without the GIL, and returns its value or raises its error.
template <class Call>
auto WithoutGil(Call call) {
  auto result = [&] {
    const nb::gil_scoped_release released;
    return call();
  }();
  if constexpr (std::is_same_v<decltype(result), absl::Status>) {
    Check(result);
  } else {
    Check(result.status());
    return *std::move(result);
  }
}

// Call it once, at the import.
void NoteMainThread();

// With a check that lets Python's signal handlers run during a wait, so that Ctrl-C ends it.
ClientOptions InterruptibleOptions(std::string address, double timeout);

void BindCompletion(nb::module_& module);
void BindHashing(nb::module_& module);
void BindSchedules(nb::module_& module);
void BindClient(nb::module_& module);
void BindFiles(nb::module_& module);
void BindTracker(nb::module_& module);

}  // namespace ema::python

#endif  // EMA_CLIENT_PYTHON_BINDING_BOUNDARY_H_
