// Streams, events and copies.

#include <chrono>
#include <cstring>
#include <fstream>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "common/cuda/gpu.h"
#include "tests/support/cuda_double/double.h"

namespace ema::cuda {
namespace {

// Work on any stream but the default one starts this late, so that what should wait for it, and
// does not, overtakes it.
constexpr std::chrono::milliseconds kSideDelay(2);
// Longer than a step of the tests' networks.
constexpr std::chrono::milliseconds kSlowCopy(50);

using Clock = std::chrono::steady_clock;

// A point in a stream. One that is not valid has been passed.
using Mark = std::shared_future<void>;

struct Queue {
  int gpu;
  bool is_default;
  Mark last;
  bool capturing = false;
};

struct Event {
  Mark mark;
  // When its stream last passed it. Null if it is not timed.
  std::shared_ptr<Clock::time_point> passed;
};

struct State {
  std::mutex mutex;
  // By GPU and handle. Streams that are destroyed stay, since their work goes on.
  std::map<std::pair<int, void*>, Queue> queues;
  // The last copy that each engine was given, by GPU and direction.
  std::map<std::pair<int, Direction>, Mark> engines;
};

State& Streams() {
  static auto* const state = new State();
  return *state;
}

void Await(const Mark& mark) {
  if (mark.valid()) mark.wait();
}

// Needs the lock.
Queue* QueueOf(void* stream) {
  auto& queues = Streams().queues;
  if (stream == nullptr) queues.try_emplace({CurrentGpu(), nullptr}, Queue{CurrentGpu(), true});
  const auto found = queues.find({CurrentGpu(), stream});
  return found == queues.end() ? nullptr : &found->second;
}

Mark EndOf(void* stream) {
  const std::lock_guard lock(Streams().mutex);
  const Queue* queue = QueueOf(stream);
  return queue != nullptr ? queue->last : Mark();
}

Mark MarkOf(void* event) {
  const std::lock_guard lock(Streams().mutex);
  return static_cast<Event*>(event)->mark;
}

bool HasPassed(const Mark& mark) {
  return !mark.valid() || mark.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

void AwaitRemoval(const std::string& file) {
  while (IsSet(file)) std::this_thread::sleep_for(kSideDelay);
}

// The work also waits for all that the engine for `direction` was given before.
int EnqueueOn(void* stream, std::optional<Direction> direction, std::function<void()> work) {
  std::unique_lock lock(Streams().mutex);
  Queue* queue = QueueOf(stream);
  if (queue == nullptr) return Violation("a stream was used in another GPU's context");
  if (queue->capturing) return Violation("work went into a CUDA graph");
  std::promise<void> done;
  const Mark before = std::exchange(queue->last, done.get_future().share());
  const Mark own = queue->last;
  const Mark turn =
      direction ? std::exchange(Streams().engines[{queue->gpu, *direction}], own) : Mark();
  std::thread([before, turn, late = !queue->is_default, work = std::move(work),
               done = std::move(done)]() mutable {
    Await(before);
    if (late) std::this_thread::sleep_for(kSideDelay);
    Await(turn);
    work();
    done.set_value();
  }).detach();
  lock.unlock();
  if (stream == nullptr && IsSet("cpu-kernels")) Await(own);
  return 0;
}

void PassEngineToHost(size_t bytes, void* stream) {
  if (stream != nullptr && IsSet("slow-copies")) std::this_thread::sleep_for(kSlowCopy);
  if (IsSet("copies")) std::ofstream(FileNamed("copies"), std::ios::app) << bytes << '\n';
  AwaitRemoval("hold-copies");
}

// With host memory that is not pinned, it takes both liberties that the driver has: it waits for
// the stream, and returns before the copy is made.
int Copy(void* to, bool to_gpu, const void* from, bool from_gpu, size_t size, void* stream) {
  const auto bytes = static_cast<int64_t>(size);
  if (to_gpu != from_gpu && !IsPinned(to_gpu ? from : to, bytes)) Await(EndOf(stream));
  std::optional<Direction> engine;
  if (to_gpu != from_gpu) engine = to_gpu ? Direction::kToGpu : Direction::kToHost;
  return EnqueueOn(stream, engine, [=, gpu = CurrentGpu()] {
    if (!to_gpu) PassEngineToHost(size, stream);
    void* out = to_gpu ? Resolve(gpu, to, bytes) : to;
    const void* in = from_gpu ? Resolve(gpu, from, bytes) : from;
    if (out != nullptr && in != nullptr) std::memcpy(out, in, size);
  });
}

}  // namespace

int Enqueue(void* stream, std::function<void()> work) {
  return EnqueueOn(stream, std::nullopt, std::move(work));
}

void SynchronizeGpu() {
  std::vector<Mark> marks;
  {
    const std::lock_guard lock(Streams().mutex);
    for (const auto& [key, queue] : Streams().queues) {
      if (queue.gpu == CurrentGpu()) marks.push_back(queue.last);
    }
  }
  for (const Mark& mark : marks) Await(mark);
}

int cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t bytes, void* stream) {
  EMA_DOUBLE_ENTER();
  return Copy(to, true, from, false, bytes, stream);
}

int cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t bytes, void* stream) {
  EMA_DOUBLE_ENTER();
  return Copy(to, false, from, true, bytes, stream);
}

int cuMemcpyDtoDAsync_v2(void* to, const void* from, size_t bytes, void* stream) {
  EMA_DOUBLE_ENTER();
  return Copy(to, true, from, true, bytes, stream);
}

int cuStreamCreate(void** stream, unsigned flags) {
  EMA_DOUBLE_ENTER();
  if (flags != kStreamNonBlocking) return Violation("a stream would wait for the default stream");
  *stream = new char();
  const std::lock_guard lock(Streams().mutex);
  Streams().queues.try_emplace({CurrentGpu(), *stream}, Queue{CurrentGpu(), false});
  return 0;
}

int cuStreamDestroy_v2(void* /*stream*/) { return Refusal(__func__); }

int cuStreamIsCapturing(void* stream, int* state) {
  EMA_DOUBLE_ENTER();
  const std::lock_guard lock(Streams().mutex);
  const Queue* queue = QueueOf(stream);
  if (queue == nullptr) return Violation("a stream was used in another GPU's context");
  *state = queue->capturing ? 1 : 0;
  return 0;
}

int cuStreamWaitEvent(void* stream, void* event, unsigned /*flags*/) {
  EMA_DOUBLE_ENTER();
  return Enqueue(stream, [mark = MarkOf(event)] { Await(mark); });
}

int cuEventCreate(void** event, unsigned flags) {
  EMA_DOUBLE_ENTER();
  const bool timed = (flags & kEventDisableTiming) == 0;
  *event = new Event{Mark(), timed ? std::make_shared<Clock::time_point>() : nullptr};
  return 0;
}

int cuEventDestroy_v2(void* event) {
  delete static_cast<Event*>(event);
  return Refusal(__func__);
}

int cuEventRecord(void* event, void* stream) {
  EMA_DOUBLE_ENTER();
  Event& recorded = *static_cast<Event*>(event);
  if (recorded.passed) {
    const int result = Enqueue(stream, [passed = recorded.passed] { *passed = Clock::now(); });
    if (result != 0) return result;
  }
  Mark mark = EndOf(stream);
  const std::lock_guard lock(Streams().mutex);
  recorded.mark = std::move(mark);
  return 0;
}

int cuEventQuery(void* event) {
  EMA_DOUBLE_ENTER();
  return HasPassed(MarkOf(event)) ? 0 : kNotReady;
}

int cuEventElapsedTime(float* milliseconds, void* first, void* second) {
  EMA_DOUBLE_ENTER();
  for (void* event : {first, second}) {
    if (!static_cast<Event*>(event)->passed || !MarkOf(event).valid()) {
      return Violation("an event that has no time was asked for it");
    }
    if (!HasPassed(MarkOf(event))) return kNotReady;
  }
  const auto elapsed = *static_cast<Event*>(second)->passed - *static_cast<Event*>(first)->passed;
  *milliseconds = std::chrono::duration<float, std::milli>(elapsed).count();
  return 0;
}

int cuEventSynchronize(void* event) {
  Await(MarkOf(event));
  return Refusal(__func__);
}

// Stands for a kernel that writes these values.
EMA_DOUBLE_EXPORT ema_double_write(void* to, const char* values, size_t bytes, void* stream) {
  return Enqueue(stream, [=, kept = std::string(values, bytes), gpu = CurrentGpu()] {
    if (void* out = Resolve(gpu, to, std::ssize(kept))) std::memcpy(out, kept.data(), bytes);
  });
}

EMA_DOUBLE_EXPORT ema_double_synchronize() {
  SynchronizeGpu();
  return 0;
}

// Stands for a long kernel, which runs for as long as the file `name` exists.
EMA_DOUBLE_EXPORT ema_double_block(void* stream, const char* name) {
  return Enqueue(stream, [file = std::string(name)] { AwaitRemoval(file); });
}

EMA_DOUBLE_EXPORT ema_double_capture(void* stream, int capturing) {
  const std::lock_guard lock(Streams().mutex);
  QueueOf(stream)->capturing = capturing != 0;
  return 0;
}

}  // namespace ema::cuda
