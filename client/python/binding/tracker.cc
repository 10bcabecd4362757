// The tracker, as ema_sidecar/_tracking/ uses it.

#include "ema/tracker.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <iostream>

#include "client/python/binding/calls.h"
#include "client/python/binding/census.h"
#include "client/python/binding/tuples.h"
#include "common/base/status.h"

namespace ema::python {
namespace {

// Calls the methods of an ema_sidecar._torch._weights.Weights.
class PythonSource final : public WeightSource {
 public:
  explicit PythonSource(nb::object weights) : weights_(std::move(weights)) {}

  ~PythonSource() override {
    const nb::gil_scoped_acquire acquired;
    census_.reset();
    weights_.reset();
  }

  // Has the next Refresh scan the model, since the census may see a new tensor a few pushes late.
  void DistrustCensus() { distrusted_ = true; }

  absl::StatusOr<bool> Refresh(std::vector<Weight>& weights) override {
    using Row =
        std::tuple<SpecTuple, Role, uintptr_t, std::vector<int64_t>, bool, bool, std::string, int>;
    bool changed = false;
    EMA_RETURN_IF_ERROR(InPython([&] {
      changed = std::exchange(distrusted_, false) || !census_ || !census_->IsCurrent();
      if (!changed) return;
      census_.reset();
      const nb::object scan = weights_.attr("scan")();
      weights.clear();
      for (const nb::handle row : scan.attr("rows")) {
        const auto [spec, role, address, strides, fenced, mirrored, problem, gpu] =
            nb::cast<Row>(row);
        weights.push_back(
            {ToSpec(spec), role, ToPointer(address), strides, fenced, mirrored, problem, gpu});
      }
      census_.emplace(scan);
    }));
    return changed;
  }

  absl::StatusOr<std::vector<Stamp>> Stamps(const std::vector<size_t>& indices) override {
    std::vector<Stamp> stamps(indices.size());
    EMA_RETURN_IF_ERROR(InPython([&] {
      if (census_) stamps = census_->Stamps(indices);
    }));
    return stamps;
  }

  absl::Status UpdateMirrors(const std::vector<size_t>& indices) override {
    return InPython([&] { weights_.attr("update_mirrors")(indices); });
  }

  absl::Status MoveToShared(const std::vector<size_t>& indices, Allocate allocate) override {
    absl::Status allocated;
    EMA_RETURN_IF_ERROR(InPython([&] {
      const nb::object move = weights_.attr("plan_move")(indices);
      const auto mappings = allocate(nb::cast<std::vector<int64_t>>(move.attr("sizes")));
      allocated = mappings.status();
      if (!allocated.ok()) return;
      nb::list blocks;
      for (const std::shared_ptr<const Mapping>& mapping : *mappings) {
        blocks.append(Memory{mapping});
      }
      move.attr("into")(blocks);
    }));
    return allocated;
  }

  absl::Status MoveBack() override {
    return InPython([&] { weights_.attr("move_back")(); });
  }

  absl::StatusOr<void*> CurrentStream(int gpu) override {
    void* stream = nullptr;
    EMA_RETURN_IF_ERROR(InPython(
        [&] { stream = ToPointer(nb::cast<uintptr_t>(weights_.attr("current_stream")(gpu))); }));
    return stream;
  }

  absl::StatusOr<std::shared_ptr<const void>> Hold(const std::vector<size_t>& indices) override {
    PyObject* storages = nullptr;
    EMA_RETURN_IF_ERROR(
        InPython([&] { storages = weights_.attr("keep_allocated")(indices).release().ptr(); }));
    return std::shared_ptr<PyObject>(storages, [](PyObject* held) {
      if (Py_IsInitialized() == 0) return;
      const nb::gil_scoped_acquire acquired;
      Py_DECREF(held);
    });
  }

  absl::Status NoteWritten(const std::vector<size_t>& indices,
                           const std::vector<uint64_t>& hashes) override {
    return InPython([&] { weights_.attr("note_written")(indices, hashes); });
  }

 private:
  nb::object weights_;
  std::optional<Census> census_;
  bool distrusted_ = false;
};

struct BoundTracker {
  std::shared_ptr<Tracker> tracker;
  std::shared_ptr<PythonSource> source;
};

// Names a teacher to its tracker, which alone keeps it alive.
struct TeacherHandle {
  std::weak_ptr<PythonSource> source;
};

TeacherHandle Teach(BoundTracker& self, nb::object weights, const std::string& track, int64_t every,
                    int64_t lag, bool fill, bool hashes) {
  const auto source = std::make_shared<PythonSource>(std::move(weights));
  WithoutGil([&] {
    return self.tracker->Teach(source, {track, every, lag, /*buffers=*/true, fill, hashes});
  });
  return {source};
}

void StopTeaching(BoundTracker& self, const TeacherHandle& teacher) {
  if (const std::shared_ptr<PythonSource> source = teacher.source.lock()) {
    WithoutGil([&] { return self.tracker->StopTeaching(*source); });
  }
}

// Set once Python is gone, and so takes nothing out of an inbox any more.
std::atomic<bool> exiting = false;

void PrintAtExit(absl::string_view text) { std::cerr << "ema-sidecar: " << text << '\n'; }

void LogNow(const Notice& notice) {
  InPython([&] {
    nb::module_::import_("ema_sidecar._errors").attr("logger").attr("warning")("%s", notice.text);
  }).IgnoreError();
}

using TensorTuple = std::tuple<SpecTuple, Rule, uintptr_t>;
using ProgressTuple = std::tuple<int64_t, int64_t, int64_t, int64_t>;
using TrackTuple = std::tuple<std::string, std::string, ProgressTuple, std::vector<TensorTuple>>;

// The caller keeps the tensors alive.
void LoadState(BoundTracker& self, int64_t step, int64_t samples,
               const std::vector<TrackTuple>& tracks, const std::string& lineage) {
  TrackerState state{step, samples};
  for (const auto& [name, schedule, progress, tensors] : tracks) {
    Snapshot snapshot{.track = name,
                      .progress = std::make_from_tuple<TrackProgress>(progress),
                      .lineage = lineage};
    for (const auto& [spec, rule, address] : tensors) {
      snapshot.tensors.push_back({ToSpec(spec), ToPointer(address)});
      snapshot.tensors.back().spec.rule = rule;
    }
    state.tracks.push_back({std::move(snapshot), schedule});
  }
  WithoutGil([&] { return self.tracker->LoadState(state); });
}

void PushNext(BoundTracker& self) {
  WithoutGil([&] { return self.tracker->Push({}); });
}

using DeltaTuple = std::tuple<SpecTuple, uintptr_t, std::optional<Numbers>>;

// The caller keeps the values alive.
void PushDelta(BoundTracker& self, const std::vector<DeltaTuple>& tuples,
               std::optional<int64_t> step, std::optional<double> decay,
               const DecayOverrides& decays, std::optional<int64_t> samples) {
  std::vector<TensorDelta> deltas;
  for (const auto& [tuple, address, rows] : tuples) {
    const TensorSpec spec = ToSpec(tuple);
    deltas.push_back({spec.name, spec.dtype, spec.shape, ToPointer(address), rows});
  }
  WithoutGil([&] { return self.tracker->PushDelta(deltas, {step, decay, decays, samples}); });
}

nb::tuple SaveState(BoundTracker& self) {
  TrackerState state = WithoutGil([&] { return self.tracker->SaveState(); });
  nb::list tracks;
  for (TrackerState::Track& track : state.tracks) {
    tracks.append(nb::make_tuple(std::move(track.snapshot), track.schedule));
  }
  return nb::make_tuple(state.step, state.samples, tracks);
}

nb::list RulesOf(const BoundTracker& self) {
  nb::list rules;
  for (const TensorSpec& tensor : self.tracker->manifest()) {
    rules.append(nb::make_tuple(tensor.names(), tensor.rule));
  }
  return rules;
}

// Python's own exit handlers do not learn the exit status, which is what tells a finished run from
// a failed one. The tracker is never destroyed, since that would call into Python.
void PrepareForExit(BoundTracker& self) {
  on_exit(
      [](int status, void* tracker) {
        exiting = true;
        const absl::Status ended =
            (*static_cast<std::shared_ptr<Tracker>*>(tracker))->EndRunAtExit(status != 0);
        if (absl::IsUnavailable(ended)) PrintAtExit(ended.message());
      },
      new std::shared_ptr<Tracker>(self.tracker));
  WithoutGil([&] { return self.tracker->PrepareForExit(); });
}

template <absl::Status (Tracker::*kMethod)()>
void Forward(BoundTracker& self) {
  WithoutGil([&] { return (*self.tracker.*kMethod)(); });
}

void BindOptions(nb::module_& module) {
  nb::enum_<Role>(module, "Role")
      .value("trainable", Role::kTrainable)
      .value("plain", Role::kPlain)
      .value("frozen", Role::kFrozen)
      .value("buffer", Role::kBuffer)
      .value("exact_buffer", Role::kExactBuffer)
      .value("quantized", Role::kQuantized)
      .value("teacher", Role::kTeacher);
  nb::enum_<Transport>(module, "Transport")
      .value("auto", Transport::kAuto)
      .value("shm", Transport::kShm)
      .value("stream", Transport::kStream)
      .value("cuda_ipc", Transport::kCudaIpc)
      .value("delta", Transport::kDelta);
  nb::enum_<IfExists>(module, "IfExists")
      .value("error", IfExists::kError)
      .value("resume", IfExists::kResume)
      .value("replace", IfExists::kReplace)
      .value("replace_ended", IfExists::kReplaceEnded);
  nb::enum_<Notice::Kind>(module, "NoticeKind")
      .value("info", Notice::Kind::kInfo)
      .value("daemon_started", Notice::Kind::kDaemonStarted)
      .value("warning", Notice::Kind::kWarning)
      .value("slow_path", Notice::Kind::kSlowPath)
      .value("recovered", Notice::Kind::kRecovered)
      .value("not_durable", Notice::Kind::kNotDurable)
      .value("housekeeping", Notice::Kind::kHousekeeping);
  nb::enum_<WhenBusy>(module, "WhenBusy")
      .value("wait", WhenBusy::kWait)
      .value("skip", WhenBusy::kSkip);
  nb::class_<Inbox>(module, "Inbox")
      .def(nb::init<>())
      .def("take", [](Inbox& self) { return std::exchange(*self.notices, {}); })
      .def("ring", [](Inbox& self) { self.bell->release(); })
      .def(
          "await_bell",
          [](Inbox& self, double seconds) {
            return self.bell->try_acquire_for(std::chrono::duration<double>(seconds));
          },
          nb::call_guard<nb::gil_scoped_release>());

  using Names = std::vector<std::string>;
  nb::class_<RuleOptions>(module, "RuleOptions").def(nb::init<Rule, Rule, Names, Names>());
  nb::class_<TrackSpec>(module, "TrackSpec").def(nb::init<std::string, Schedule>());
  nb::class_<TrackerOptions>(module, "TrackerOptions")
      .def("__init__",
           [](TrackerOptions* self, const std::string& address, double timeout,
              const std::string& shadow_dtype, bool raise_errors, const Inbox& inbox) {
             new (self)
                 TrackerOptions{.client = InterruptibleOptions(address, timeout),
                                .shadow_dtype = DtypeFromName(shadow_dtype),
                                .on_error = raise_errors ? OnError::kRaise : OnError::kContinue,
                                .on_notice =
                                    [notices = inbox.notices](const Notice& notice) {
                                      notices->emplace_back(notice.kind, notice.text);
                                      if (exiting && notice.kind != Notice::Kind::kInfo)
                                        PrintAtExit(notice.text);
                                    },
                                .on_loan_copied = [bell = inbox.bell] { bell->release(); },
                                .on_long_wait = LogNow};
           })
      .def("set_credentials",
           [](TrackerOptions& self, const Credentials& credentials) {
             self.client.credentials = credentials;
           })
      .def("set_shard", [](TrackerOptions& self, int rank, int count,
                           const std::string& job_id) { self.shard = {rank, count, job_id}; })
      .def_rw("name", &TrackerOptions::name)
      .def_rw("tracks", &TrackerOptions::tracks)
      .def_rw("transport", &TrackerOptions::transport)
      .def_rw("shadow_device", &TrackerOptions::shadow_device)
      .def_rw("rules", &TrackerOptions::rules)
      .def_rw("if_exists", &TrackerOptions::if_exists)
      .def_rw("when_busy", &TrackerOptions::when_busy)
      .def_rw("threads", &TrackerOptions::threads)
      .def_rw("daemon_program", &TrackerOptions::daemon_program)
      .def_rw("await_state", &TrackerOptions::await_state)
      .def_rw("transient", &TrackerOptions::transient);
}

}  // namespace

void BindTracker(nb::module_& module) {
  BindOptions(module);
  module.def("caller", Caller);
  module.def("reads_tensor_fields", [] { return FieldFinder::Create().has_value(); });
  const nb::class_<TeacherHandle> handle(module, "TeacherHandle");
  nb::class_<BoundTracker>(module, "Tracker")
      .def("__init__",
           [](BoundTracker* self, nb::object weights, const TrackerOptions& options) {
             const auto source = std::make_shared<PythonSource>(std::move(weights));
             new (self)
                 BoundTracker{WithoutGil([&] { return Tracker::Create(source, options); }), source};
           })
      .def_prop_ro("samples", [](const BoundTracker& self) { return self.tracker->samples(); })
      .def_prop_ro("step", [](const BoundTracker& self) { return self.tracker->step(); })
      .def("push_next", PushNext)
      .def(
          "push",
          [](BoundTracker& self, std::optional<int64_t> step, std::optional<double> decay,
             const DecayOverrides& decays, std::optional<int64_t> samples) {
            WithoutGil([&] { return self.tracker->Push({step, decay, decays, samples}); });
          },
          nb::arg().none(), nb::arg().none(), nb::arg(), nb::arg().none())
      .def("push_delta", PushDelta, nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg(),
           nb::arg().none())
      .def("fence", Forward<&Tracker::Fence>)
      .def("end_loan", Forward<&Tracker::EndLoan>)
      .def("end_idle_loan", Forward<&Tracker::EndIdleLoan>)
      .def("check_frozen", Forward<&Tracker::CheckFrozen>)
      .def("wait", Forward<&Tracker::Wait>)
      .def("snapshot",
           [](BoundTracker& self, const std::string& track) {
             return WithoutGil([&] { return self.tracker->GetSnapshot(track); });
           })
      .def("borrow_slot",
           [](BoundTracker& self) {
             auto mapping = WithoutGil([&] { return self.tracker->BorrowSlot(); });
             return mapping ? nb::cast(Memory{std::move(mapping)}) : nb::none();
           })
      .def("teach", Teach)
      .def("stop_teaching", StopTeaching)
      .def("rules", RulesOf)
      .def("save_state", SaveState)
      .def("load_state", LoadState, nb::arg(), nb::arg(), nb::arg(), nb::arg() = "")
      .def("refresh",
           [](BoundTracker& self) {
             self.source->DistrustCensus();
             return WithoutGil([&] { return self.tracker->Refresh(); });
           })
      .def("close", [](BoundTracker& self,
                       bool failed) { WithoutGil([&] { return self.tracker->Close(failed); }); })
      .def_prop_ro("closed", [](const BoundTracker& self) { return self.tracker->closed(); })
      .def("prepare_for_exit", PrepareForExit);
}

}  // namespace ema::python
