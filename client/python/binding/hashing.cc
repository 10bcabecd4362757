// Tells that tensors' memory has changed.

#include <nanobind/stl/pair.h>

#include <algorithm>

#include "client/cpp/capture/host_copy.h"
#include "client/python/binding/tuples.h"

namespace ema::python {
namespace {

// A thread takes longer to start than less than this takes to read.
constexpr int64_t kBytesForAThread = int64_t{1} << 20;

// Of each address and size.
std::vector<uint64_t> HashMemory(const std::vector<std::pair<uintptr_t, int64_t>>& runs,
                                 int threads) {
  std::vector<HostCopy> reads;
  int64_t all = 0;
  for (const auto& [address, bytes] : runs) {
    reads.push_back({ToPointer(address), bytes});
    all += bytes;
  }
  ThreadPool pool(static_cast<int>(std::clamp<int64_t>(all / kBytesForAThread, 1, threads)));
  return CopyOnHost(reads, /*hashes=*/true, pool);
}

}  // namespace

void BindHashing(nb::module_& module) {
  module.def("hash_memory", HashMemory, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace ema::python
