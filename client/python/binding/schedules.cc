// The schedules, as ema_sidecar/_schedules.py builds them.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/variant.h>

#include "client/python/binding/boundary.h"
#include "common/schedule.h"

namespace ema::python {

void BindSchedules(nb::module_& module) {
  using Optional = std::optional<double>;
  nb::class_<Constant>(module, "Constant").def(nb::init<double, bool>());
  nb::class_<Ramp>(module, "Ramp").def(nb::init<double>());
  nb::class_<InversePower>(module, "InversePower").def(nb::init<double, double, double, double>());
  nb::class_<HalfLife>(module, "HalfLife")
      .def(nb::init<Optional, Optional, Optional>(), nb::arg().none(), nb::arg().none(),
           nb::arg().none());
  nb::class_<ExponentialWarmup>(module, "ExponentialWarmup").def(nb::init<double, double>());
  nb::class_<Cosine>(module, "Cosine").def(nb::init<double, int64_t>());
  nb::class_<Uniform>(module, "Uniform").def(nb::init<>());
  nb::class_<PowerFunction>(module, "PowerFunction").def(nb::init<double>());

  nb::class_<Schedule>(module, "Schedule")
      .def("__init__", [](Schedule* self, const Curve& curve, int64_t start, int64_t every) {
        const Schedule schedule{curve, start, every};
        Check(ValidateSchedule(schedule));
        new (self) Schedule(schedule);
      });
}

}  // namespace ema::python
