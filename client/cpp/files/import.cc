// Client::Import: a registration whose data comes from files.

#include <cmath>
#include <filesystem>

#include "absl/strings/numbers.h"
#include "client/cpp/connection/write_manifest.h"
#include "client/cpp/files/safetensors_reader.h"
#include "common/base/status.h"
#include "common/base/typed.h"
#include "common/protocol/wire/wire.h"
#include "common/tensor/wrapped_names.h"
#include "ema/client.h"
#include "ema/v1/service.pb.h"

namespace ema {
namespace {

using Metadata = std::map<std::string, std::string>;

absl::StatusOr<std::optional<int64_t>> CountIn(const Metadata& metadata, const std::string& key) {
  const auto found = metadata.find(key);
  if (found == metadata.end()) return std::nullopt;
  if (int64_t count = 0; absl::SimpleAtoi(found->second, &count) && count >= 0) return count;
  return InvalidError("its metadata has ", Quoted(found->second), " for ", key);
}

absl::StatusOr<TrackProgress> ProgressOf(const ImportOptions& options, const Metadata& metadata) {
  const absl::StatusOr<std::optional<int64_t>> own_step = CountIn(metadata, "ema.step");
  std::optional<int64_t> step = options.step;
  std::optional<int64_t> samples = options.samples;
  if (!step) {
    EMA_ASSIGN_OR_RETURN(step, own_step);
    if (!step) return InvalidError("it does not say which step it holds; pass --step");
  }
  if (!samples && own_step.ok() && step == *own_step) {
    EMA_ASSIGN_OR_RETURN(samples, CountIn(metadata, "ema.samples"));
  }
  TrackProgress progress{*step, samples.value_or(0)};
  if (progress.step < 0) return InvalidError("the step must be 0 or more, not ", progress.step);
  if (progress.samples < 0) return InvalidError("samples must be 0 or more, not ", *samples);
  const Schedule& schedule = options.schedule;
  const auto* half_life = std::get_if<HalfLife>(&schedule.curve);
  if (half_life != nullptr && half_life->samples && half_life->rampup && !samples && *step > 0) {
    return InvalidError("the schedule ramps up over the samples seen so far; pass --samples");
  }
  // As for a gap, the samples are spread evenly over the steps.
  progress.samples_at_start = progress.samples;
  if (progress.step > schedule.start) {
    progress.samples_at_start =
        std::llround(static_cast<long double>(progress.samples) / progress.step * schedule.start);
  }
  return progress;
}

// So that readers get the unwrapped model's names, as they do from a trainer.
Manifest Uncompiled(Manifest tensors) {
  std::vector<std::string> names;
  names.reserve(tensors.size());
  for (const TensorSpec& tensor : tensors) names.push_back(tensor.name);
  names = UncompiledNames(names);
  for (size_t i = 0; i < names.size(); ++i) tensors[i].name = std::move(names[i]);
  return tensors;
}

v1::RegisterRequest ImportHeader(const std::string& name, const TrackSpec& track,
                                 const TrackProgress& progress, int64_t tensors, bool replace) {
  v1::RegisterRequest request;
  v1::RegisterHeader& header = *request.mutable_header();
  header.set_name(name);
  *header.add_tracks() = ToWire(track);
  header.set_tensor_count(tensors);
  header.set_if_exists(replace ? v1::IF_EXISTS_REPLACE : v1::IF_EXISTS_ERROR);
  v1::SavedState& state = *header.mutable_state();
  state.set_step(progress.step);
  state.set_samples(progress.samples);
  *state.add_tracks() = ToWire(progress);
  state.set_imported(true);
  return request;
}

absl::StatusOr<Imported> Send(Channel& channel, const std::string& name, const std::string& path,
                              const ImportOptions& options, const Patience& patience) {
  EMA_RETURN_IF_ERROR(ValidateName("model", name));
  EMA_ASSIGN_OR_RETURN(const safetensors::Reader reader, safetensors::Reader::Open(path));
  const auto& [tensors, metadata] = reader.header();
  TrackSpec track{options.track, options.schedule};
  if (track.name.empty()) {
    track.name = metadata.contains("ema.track") ? metadata.at("ema.track") : "default";
  }
  EMA_RETURN_IF_ERROR(ValidateTracks({track}));
  EMA_ASSIGN_OR_RETURN(const TrackProgress progress, ProgressOf(options, metadata));

  // The call below cannot be repeated, so this one finds out whether the connection is dead.
  EMA_RETURN_IF_ERROR(channel.CheckHealth(patience));
  EMA_ASSIGN_OR_RETURN(const std::unique_ptr<Call> call,
                       channel.Start("Register", channel.WhileAtWork(patience)));
  call->Write(ImportHeader(name, track, progress, std::ssize(tensors), options.replace), false);
  WriteManifest(*call, Uncompiled(tensors));
  v1::RegisterRequest request;
  int64_t total = 0;
  for (const TensorSpec& tensor : tensors) total += tensor.bytes();
  ByteCount count(patience.on_progress, total);
  // If the daemon ends the call early, its answer says why. A stream that is short changes nothing.
  EMA_RETURN_IF_ERROR(reader.Read([&](std::string& data) {
    count.Add(std::ssize(data));
    request.mutable_data()->swap(data);
    return call->Write(request, false);
  }));
  v1::RegisterResponse response;
  EMA_RETURN_IF_ERROR(call->Complete(response));
  return Imported{track.name,
                  response.run_id(),
                  response.step(),
                  std::ssize(tensors),
                  {response.warnings().begin(), response.warnings().end()}};
}

}  // namespace

absl::StatusOr<Imported> Client::Import(const std::string& name, const std::string& path,
                                        const ImportOptions& options) const {
  EMA_RETURN_IF_ERROR(CheckOneDaemon("an import"));
  EMA_RETURN_IF_ERROR(Reach());
  const std::string file = TypedPath(path);
  absl::StatusOr<Imported> imported = Send(*daemons_[0], name, file, options, PatienceOf(options_));
  EMA_RETURN_IF_ERROR(WithContext(imported.status(), "cannot import " + file));
  if (std::error_code ignored; std::filesystem::exists(file + "/ema_sidecar.pt", ignored)) {
    imported->warnings.push_back(absl::StrCat(
        file,
        " is a trainer's checkpoint, so these are its training weights; its average is in "
        "ema_sidecar.pt, for a tracker's load_state_dict"));
  }
  return imported;
}

}  // namespace ema
