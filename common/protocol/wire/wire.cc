#include "common/protocol/wire/wire.h"

#include "common/base/status.h"
#include "common/schedule/curves.h"

namespace ema {
namespace {

static_assert(static_cast<int>(Dtype::kOpaque) == v1::Dtype_MAX);
static_assert(static_cast<int>(Rule::kIgnore) == v1::Rule_MAX);
static_assert(static_cast<int>(RunState::kCrashed) == v1::RunState_MAX);

template <class Enum>
absl::StatusOr<Enum> KnownValue(absl::string_view kind, int value, int largest) {
  if (value < 1 || value > largest) return InvalidError(kind, " ", value, " is unset or unknown");
  return static_cast<Enum>(value);
}

using Field = google::protobuf::FieldDescriptor;
using google::protobuf::Message;

void Set(Message& out, const Field* field, double value) {
  out.GetReflection()->SetDouble(&out, field, value);
}
void Set(Message& out, const Field* field, int64_t value) {
  out.GetReflection()->SetInt64(&out, field, value);
}
void Set(Message& out, const Field* field, bool value) {
  out.GetReflection()->SetBool(&out, field, value);
}
void Set(Message& out, const Field* field, std::optional<double> value) {
  if (value) Set(out, field, *value);
}

void Get(const Message& in, const Field* field, double& value) {
  value = in.GetReflection()->GetDouble(in, field);
}
void Get(const Message& in, const Field* field, int64_t& value) {
  value = in.GetReflection()->GetInt64(in, field);
}
void Get(const Message& in, const Field* field, bool& value) {
  value = in.GetReflection()->GetBool(in, field);
}
void Get(const Message& in, const Field* field, std::optional<double>& value) {
  if (in.GetReflection()->HasField(in, field)) Get(in, field, value.emplace());
}

const google::protobuf::OneofDescriptor& CurveFields() {
  return *v1::Schedule::descriptor()->FindOneofByName("curve");
}

void Fill(Curve curve, v1::Schedule& schedule) {
  for (int i = 0; i < CurveFields().field_count(); ++i) {
    const Field* field = CurveFields().field(i);
    if (field->message_type()->name() != NameOf(curve)) continue;
    Message& out = *v1::Schedule::GetReflection()->MutableMessage(&schedule, field);
    EachParameter(curve, [&](const Parameter& parameter, const auto& value) {
      Set(out, out.GetDescriptor()->FindFieldByName(parameter.name), value);
    });
  }
}

std::optional<Curve> CurveFromWire(const v1::Schedule& schedule) {
  const auto& reflection = *v1::Schedule::GetReflection();
  const Field* field = reflection.GetOneofFieldDescriptor(schedule, &CurveFields());
  std::optional<Curve> curve =
      field == nullptr ? std::nullopt : CurveNamed(field->message_type()->name());
  if (!curve) return std::nullopt;
  const Message& in = reflection.GetMessage(schedule, field);
  EachParameter(*curve, [&](const Parameter& parameter, auto& value) {
    Get(in, in.GetDescriptor()->FindFieldByName(parameter.name), value);
  });
  return curve;
}

}  // namespace

v1::TensorSpec ToWire(const TensorSpec& tensor) {
  v1::TensorSpec message;
  message.set_name(tensor.name);
  message.set_dtype(ToWire(tensor.dtype));
  message.mutable_shape()->Add(tensor.shape.begin(), tensor.shape.end());
  message.set_rule(ToWire(tensor.rule));
  message.mutable_aliases()->Add(tensor.aliases.begin(), tensor.aliases.end());
  message.set_opaque_name(tensor.opaque_name);
  message.set_opaque_size(tensor.opaque_size);
  if (const std::optional<Part>& part = tensor.part) {
    message.mutable_part()->mutable_whole_shape()->Add(part->whole.begin(), part->whole.end());
    message.mutable_part()->mutable_start()->Add(part->start.begin(), part->start.end());
    message.mutable_part()->set_flat(part->flat);
  }
  return message;
}

v1::TrackSpec ToWire(const TrackSpec& track) {
  v1::TrackSpec message;
  message.set_name(track.name);
  v1::Schedule& schedule = *message.mutable_schedule();
  Fill(track.schedule.curve, schedule);
  schedule.set_start(track.schedule.start);
  schedule.set_every(track.schedule.every);
  if (const std::optional<Archiving>& archive = track.schedule.archive) {
    schedule.mutable_archive()->set_every(archive->every);
    schedule.mutable_archive()->set_dtype(ToWire(archive->dtype));
    schedule.mutable_archive()->set_budget_bytes(archive->budget_bytes);
  }
  return message;
}

v1::TrackProgress ToWire(const TrackProgress& progress) {
  v1::TrackProgress message;
  message.set_step(progress.step);
  message.set_samples(progress.samples);
  message.set_samples_at_start(progress.samples_at_start);
  return message;
}

v1::ModelStats ToWire(const ModelStats& stats) {
  v1::ModelStats message;
  message.set_name(stats.name);
  message.set_run_id(stats.run_id);
  message.set_state(ToWire(stats.state));
  message.set_step(stats.step);
  message.set_tensors(stats.tensors);
  message.set_applied(stats.applied);
  message.set_repeated(stats.repeated);
  message.set_skipped(stats.skipped);
  message.set_rejected(stats.rejected);
  message.set_revoked(stats.revoked);
  message.set_disturbed(stats.disturbed);
  message.set_last_update_seconds(stats.last_update_seconds);
  message.set_total_update_seconds(stats.total_update_seconds);
  message.set_trainer_wait_seconds(stats.trainer_wait_seconds);
  message.set_trainer_stall_seconds(stats.trainer_stall_seconds);
  message.set_bytes_held(stats.bytes_held);
  message.set_reader_bytes(stats.reader_bytes);
  message.set_transport(stats.transport);
  message.set_capture(stats.capture);
  message.set_device(stats.device);
  message.set_shadow_dtype(ToWire(stats.shadow_dtype));
  if (stats.durable_step) message.set_durable_step(*stats.durable_step);
  message.set_checkpoints(stats.checkpoints);
  message.set_checkpoint_failures(stats.checkpoint_failures);
  message.set_checkpoint_error(stats.checkpoint_error);
  message.set_last_checkpoint_seconds(stats.last_checkpoint_seconds);
  message.set_last_push_bytes(stats.last_push_bytes);
  message.set_answered_step(stats.answered_step);
  message.set_since(stats.since);
  message.set_awaits_trainer(stats.awaits_trainer);
  message.set_transient(stats.transient);
  message.mutable_archived_steps()->Add(stats.archived_steps.begin(), stats.archived_steps.end());
  message.set_archive_bytes(stats.archive_bytes);
  message.set_archive_missed(stats.archive_missed);
  message.set_archive_error(stats.archive_error);
  for (const TrackStats& track : stats.tracks) {
    v1::TrackStats& out = *message.add_tracks();
    out.set_name(track.name);
    out.set_schedule(track.schedule);
    out.set_step(track.step);
    out.set_decay(track.decay);
    out.set_half_life(track.half_life);
    out.set_applied(track.applied);
    out.set_skipped(track.skipped);
    out.set_distance(track.distance);
    out.set_bytes(track.bytes);
  }
  return message;
}

absl::StatusOr<Dtype> FromWire(v1::Dtype dtype) {
  return KnownValue<Dtype>("dtype", dtype, v1::Dtype_MAX);
}

absl::StatusOr<Rule> FromWire(v1::Rule rule) {
  return KnownValue<Rule>("rule", rule, v1::Rule_MAX);
}

absl::StatusOr<RunState> FromWire(v1::RunState state) {
  return KnownValue<RunState>("run state", state, v1::RunState_MAX);
}

absl::StatusOr<TensorSpec> FromWire(const v1::TensorSpec& message) {
  const absl::StatusOr<Dtype> dtype = FromWire(message.dtype());
  if (!dtype.ok()) return WithContext(dtype.status(), TensorText(message.name()));
  absl::StatusOr<Rule> rule = CanAverage(*dtype) ? Rule::kAverage : Rule::kCopy;
  if (message.rule() != v1::RULE_UNSPECIFIED) rule = FromWire(message.rule());
  if (!rule.ok()) return WithContext(rule.status(), TensorText(message.name()));
  TensorSpec tensor{.name = message.name(),
                    .dtype = *dtype,
                    .shape = {message.shape().begin(), message.shape().end()},
                    .rule = *rule,
                    .aliases = {message.aliases().begin(), message.aliases().end()}};
  if (*dtype == Dtype::kOpaque) {
    tensor.opaque_name = message.opaque_name();
    tensor.opaque_size = message.opaque_size();
  }
  if (message.has_part()) {
    const v1::Part& part = message.part();
    tensor.part = {{part.whole_shape().begin(), part.whole_shape().end()},
                   {part.start().begin(), part.start().end()},
                   part.flat()};
  }
  return tensor;
}

absl::StatusOr<TrackSpec> FromWire(const v1::TrackSpec& message) {
  const v1::Schedule& schedule = message.schedule();
  const std::optional<Curve> curve = CurveFromWire(schedule);
  if (!curve) {
    return InvalidError("track ", Quoted(message.name()), " has no schedule that is known");
  }
  TrackSpec track{message.name(),
                  {*curve, schedule.start(), schedule.every() == 0 ? 1 : schedule.every()}};
  if (!schedule.has_archive()) return track;
  Archiving archive{.every = schedule.archive().every(),
                    .budget_bytes = schedule.archive().budget_bytes()};
  if (schedule.archive().dtype() != v1::DTYPE_UNSPECIFIED) {
    EMA_ASSIGN_OR_RETURN(archive.dtype, FromWire(schedule.archive().dtype()));
  }
  track.schedule.archive = archive;
  return track;
}

TrackProgress FromWire(const v1::TrackProgress& message) {
  return {message.step(), message.samples(), message.samples_at_start()};
}

absl::StatusOr<ModelStats> FromWire(const v1::ModelStats& message) {
  ModelStats stats{
      .name = message.name(),
      .run_id = message.run_id(),
      .step = message.step(),
      .tensors = message.tensors(),
      .applied = message.applied(),
      .repeated = message.repeated(),
      .skipped = message.skipped(),
      .rejected = message.rejected(),
      .revoked = message.revoked(),
      .disturbed = message.disturbed(),
      .last_update_seconds = message.last_update_seconds(),
      .total_update_seconds = message.total_update_seconds(),
      .trainer_wait_seconds = message.trainer_wait_seconds(),
      .bytes_held = message.bytes_held(),
      .reader_bytes = message.reader_bytes(),
      .transport = message.transport(),
      .capture = message.capture(),
      .device = message.device(),
      .checkpoints = message.checkpoints(),
      .checkpoint_failures = message.checkpoint_failures(),
      .checkpoint_error = message.checkpoint_error(),
      .last_checkpoint_seconds = message.last_checkpoint_seconds(),
      .last_push_bytes = message.last_push_bytes(),
      .answered_step = message.answered_step(),
      .since = message.since(),
      .awaits_trainer = message.awaits_trainer(),
      .transient = message.transient(),
      .archived_steps = {message.archived_steps().begin(), message.archived_steps().end()},
      .archive_bytes = message.archive_bytes(),
      .archive_missed = message.archive_missed(),
      .archive_error = message.archive_error(),
      .trainer_stall_seconds = StallSeconds(message)};
  if (message.has_durable_step()) stats.durable_step = message.durable_step();
  EMA_ASSIGN_OR_RETURN(stats.state, FromWire(message.state()));
  EMA_ASSIGN_OR_RETURN(stats.shadow_dtype, FromWire(message.shadow_dtype()));
  for (const v1::TrackStats& track : message.tracks()) {
    stats.tracks.push_back({track.name(), track.schedule(), track.step(), track.decay(),
                            track.half_life(), track.applied(), track.skipped(), track.distance(),
                            track.bytes()});
  }
  return stats;
}

}  // namespace ema
