#include "client/cpp/tracker/teaching.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "common/base/status.h"

namespace ema {
namespace {

// A smaller cast takes less time than the call for a snapshot.
constexpr int64_t kLeastStoredBytes = int64_t{16} << 20;

enum class Moment : uint8_t { kNever, kBefore, kAfter };

// The step whose average a teacher holds after the push of `step`, or -1 for none.
int64_t TaughtStep(const TeachOptions& options, int64_t step) {
  return step < options.lag ? -1 : (step - options.lag) / options.every * options.every;
}

Moment MomentOf(const Teacher& teacher, const PushHeader& header) {
  const int64_t taught = TaughtStep(teacher.options(), header.step);
  if (taught == TaughtStep(teacher.options(), header.previous_step)) return Moment::kNever;
  return taught == header.step ? Moment::kAfter : Moment::kBefore;
}

// The daemon has its own buffer ready sooner than a cast, and both take one copy.
bool ReadsStored(const Teacher& teacher, const TrainerRun& run) {
  return teacher.options().lag == 0 && teacher.is_as_stored() &&
         teacher.moving_bytes() >= kLeastStoredBytes && run.session().KeepsVersions();
}

absl::Status Validate(const TeachOptions& options, const TrackerOptions& tracker) {
  if (tracker.when_busy == WhenBusy::kSkip) {
    return InvalidError(
        "a teacher would depend on which steps were skipped, so leave out when_busy=\"skip\", and "
        "raise the schedule's `every` instead");
  }
  if (options.every < 1) return InvalidError("every must be 1 or more, not ", options.every);
  if (options.lag != 0 && options.lag != 1) {
    return InvalidError("lag must be 0 or 1, not ", options.lag);
  }
  return FindTrack(tracker.tracks, options.track).status();
}

}  // namespace

absl::Status Teaching::Add(const std::shared_ptr<WeightSource>& source, const TeachOptions& options,
                           TrainerRun& run) {
  EMA_RETURN_IF_ERROR(Validate(options, options_));
  if (!source) return InvalidError("the teacher is null");
  auto teacher =
      std::make_unique<Teacher>(source, options, model_, options_.shadow_dtype, capturer_.pool());
  EMA_RETURN_IF_ERROR(model_.Refresh());
  EMA_RETURN_IF_ERROR(teacher->Look());
  EMA_RETURN_IF_ERROR(teacher->CheckIsApart());
  if (options.fill) EMA_RETURN_IF_ERROR(WriteNewest(*teacher, run, /*with_constants=*/true));
  Remove(*source);
  teachers_.push_back(std::move(teacher));
  long_wait_.set_teaches(true);
  return absl::OkStatus();
}

void Teaching::Remove(const WeightSource& source) {
  const auto is_it = [&](const auto& teacher) { return &teacher->source() == &source; };
  std::erase_if(owed_, is_it);
  std::erase_if(teachers_, is_it);
  long_wait_.set_teaches(!teachers_.empty());
}

void Teaching::Restart() {
  owed_.clear();
  for (const auto& teacher : teachers_) teacher->Restart();
}

bool Teaching::WillNeed(const Teacher& teacher, const PushHeader& header) const {
  // Both count from this step. The next push is taken to be as far ahead as this one was.
  const int64_t every = teacher.options().every;
  const int64_t to_taught = (every - header.step % every) % every;
  int64_t to_due = std::numeric_limits<int64_t>::max();
  for (const TrackSpec& track : options_.tracks) {
    to_due = std::min(to_due, track.schedule.every - header.step % track.schedule.every);
  }
  return to_taught < std::max(to_due, header.step - header.previous_step);
}

absl::Status Teaching::Look(const PushHeader& header) {
  for (const auto& teacher : teachers_) {
    if (MomentOf(*teacher, header) == Moment::kNever && !WillNeed(*teacher, header)) continue;
    EMA_RETURN_IF_ERROR(teacher->Look());
  }
  return absl::OkStatus();
}

Casts Teaching::CastsFor(const PushHeader& header, const TrainerRun& run) {
  Casts casts;
  for (const auto& teacher : teachers_) {
    if (!WillNeed(*teacher, header) || ReadsStored(*teacher, run)) continue;
    // Otherwise the write meets the error.
    if (auto cast = CastOf(*teacher); cast.ok()) casts.push_back(*std::move(cast));
  }
  return casts;
}

absl::StatusOr<std::shared_ptr<Cast>> Teaching::CastOf(Teacher& teacher) {
  EMA_ASSIGN_OR_RETURN(std::shared_ptr<Cast> cast, teacher.GetCast());
  const absl::Status& locked = cast->slot().page_lock.status();
  if (!locked.ok() && !std::exchange(has_told_of_page_lock_, true)) {
    notify_(Notice::Kind::kSlowPath,
            absl::StrCat("each write to the teacher waits for the GPU: ", locked.message()));
  }
  return cast;
}

absl::Status Teaching::WriteBefore(const PushHeader& header, TrainerRun& run) {
  absl::Status status;
  for (const auto& teacher : teachers_) {
    if (MomentOf(*teacher, header) != Moment::kBefore) continue;
    absl::Status written = Refresh(*teacher, run);
    if (absl::IsCancelled(written)) return written;
    status.Update(written);
  }
  return status;
}

absl::Status Teaching::WriteAfter(const PushHeader& header, TrainerRun& run) {
  for (const auto& teacher : teachers_) {
    if (MomentOf(*teacher, header) == Moment::kAfter) owed_.push_back(teacher.get());
  }
  absl::Status status = WriteOwed(run);
  if (!owed_.empty()) {
    notify_(Notice::Kind::kWarning,
            absl::StrCat("the push of step ", header.step,
                         " counts, but was interrupted before the teacher had its average; the "
                         "next push, wait() or state_dict() gives it that"));
  }
  return status;
}

absl::Status Teaching::CatchUp(TrainerRun& run) {
  for (Teacher* teacher : owed_) EMA_RETURN_IF_ERROR(teacher->Look());
  return WriteOwed(run);
}

absl::Status Teaching::WriteOwed(TrainerRun& run) {
  absl::Status status;
  for (; !owed_.empty(); owed_.pop_back()) {
    absl::Status written = Refresh(*owed_.back(), run);
    if (absl::IsCancelled(written)) return written;
    status.Update(written);
  }
  return status;
}

absl::Status Teaching::Refresh(Teacher& teacher, TrainerRun& run) {
  EMA_RETURN_IF_ERROR(capturer_.EndLoanForWait());
  const auto drain = [&](const Patience& patience) {
    return run.queue().AwaitDone(nullptr, patience);
  };
  // With no lag, the wait is what was asked for.
  const bool is_expected = teacher.options().lag == 0 || !run.queue().IsPending(nullptr);
  EMA_RETURN_IF_ERROR(is_expected ? run.Drain() : long_wait_.Time(LongWait::For::kTeacher, drain));
  absl::Status collected = run.Collect();
  const absl::Status written = WriteNewest(teacher, run, /*with_constants=*/false);
  if (written.ok()) has_told_of_outage_ = false;
  const bool is_daemons =
      absl::IsUnavailable(written) || absl::IsResourceExhausted(written) || IsLossOfRun(written);
  if (!is_daemons || options_.on_error == OnError::kRaise) {
    return absl::IsCancelled(written) || collected.ok() ? written : collected;
  }
  if (!std::exchange(has_told_of_outage_, true)) {
    notify_(Notice::Kind::kWarning,
            absl::StrCat("the teacher stays as it was, and does not get the average of step ",
                         run.pushed().step,
                         " or later ones until this has passed: ", written.message()));
  }
  return collected;
}

absl::Status Teaching::WriteNewest(Teacher& teacher, TrainerRun& run, bool with_constants) {
  const auto take = [&](std::optional<Dtype> dtype, const std::vector<uint32_t>& positions) {
    return run.GetSnapshot([&] {
      return run.session().PullSome(teacher.options().track, dtype, positions,
                                    PatienceOf(options_.client));
    });
  };
  const bool casts = !ReadsStored(teacher, run);
  if (casts && !teacher.HasCastOf(run.last_due())) {
    EMA_RETURN_IF_ERROR(run.queue().lasting_failure());
    EMA_ASSIGN_OR_RETURN(const std::shared_ptr<Cast> cast, CastOf(teacher));
    EMA_RETURN_IF_ERROR(cast->Take(run.last_due(), take));
  }
  if (with_constants) return teacher.WriteAll(take, casts);
  return casts ? teacher.WriteCast() : teacher.WriteMoving(take);
}

}  // namespace ema
