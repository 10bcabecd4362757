// What surrounds each call of a tracker's. In Python it would be a sixth of a step's wait.

#ifndef EMA_CLIENT_PYTHON_BINDING_CALLS_H_
#define EMA_CLIENT_PYTHON_BINDING_CALLS_H_

#include <memory>
#include <semaphore>
#include <string>
#include <utility>
#include <vector>

#include "client/python/binding/boundary.h"
#include "ema/tracker.h"

namespace ema::python {

using Notices = std::vector<std::pair<Notice::Kind, std::string>>;

// What the tracker has to say waits here, until Python can raise or log it in the right place.
struct Inbox {
  std::shared_ptr<Notices> notices = std::make_shared<Notices>();
  // Wakes the thread that ends idle loans.
  std::shared_ptr<std::counting_semaphore<>> bell = std::make_shared<std::counting_semaphore<>>(0);
};

// Gives a function that calls its first argument with the others. Meanwhile it holds `lock`, and
// has that in the set `in_call`. Then, whatever the outcome, it calls `pass_on` with the Inbox if
// that is not empty.
nb::object Caller(nb::handle lock, const nb::set& in_call, nb::handle_t<Inbox> inbox,
                  const nb::callable& pass_on);

}  // namespace ema::python

#endif  // EMA_CLIENT_PYTHON_BINDING_CALLS_H_
