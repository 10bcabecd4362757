// Tells, at every step, that a PyTorch model is still as it was when Python last scanned it.

#ifndef EMA_CLIENT_PYTHON_BINDING_CENSUS_H_
#define EMA_CLIENT_PYTHON_BINDING_CENSUS_H_

#include <cstdint>
#include <utility>
#include <vector>

#include "client/python/binding/boundary.h"
#include "client/python/binding/tensor_reader.h"
#include "ema/weight_source.h"

namespace ema::python {

// Every method, and destruction, needs the GIL.
class Census {
 public:
  // `scan` is an ema_sidecar._torch._weights.Scan.
  explicit Census(nb::handle scan);

  // Whether every container has the same members, every tensor lies where and how it did, and no
  // frozen parameter has thawed.
  bool IsCurrent();

  // Of the tensors that now stand in the places of these of the scan's weights.
  std::vector<Stamp> Stamps(const std::vector<size_t>& indices) const;

 private:
  using Pairs = std::vector<std::pair<nb::object, nb::object>>;

  // Where a tensor's objects were at the scan. Each is found only through the one before, so to
  // fetch them early takes their addresses. They are never read, and may be stale or null.
  // Without them a push takes 1.4 times as long for ResNet-50, and twice for 20,000 tensors.
  struct Hints {
    const void* object = nullptr;
    const void* impl = nullptr;
    const void* storage = nullptr;
    const void* writes = nullptr;

    static Hints Of(nb::handle tensor, const TensorReader& reader);
    void Prefetch() const;
  };

  bool NextEmptiesAreEmpty();
  Stamp StampOf(size_t index) const;

  // Writes all of that down as numbers. False if something cannot be read this way.
  bool Take(std::vector<int64_t>& record, std::vector<nb::object>* members) const;

  nb::object tensor_type_;
  TensorReader reader_;
  nb::object requires_grad_;
  std::vector<nb::object> containers_;
  std::vector<nb::object> empties_;  // The containers that are empty dicts.
  size_t next_empty_ = 0;
  Pairs lists_;
  std::vector<nb::object> tensors_;
  std::vector<nb::object> frozen_;
  Pairs places_;
  std::vector<Hints> tensor_hints_;
  std::vector<Hints> place_hints_;
  std::vector<nb::object> members_;  // Held so that no other object can take one's address.
  std::vector<int64_t> record_;
  std::vector<int64_t> scratch_;
  bool comparable_;
};

}  // namespace ema::python

#endif  // EMA_CLIENT_PYTHON_BINDING_CENSUS_H_
