#include "client/cpp/session/session.h"

#include <utility>

#include "client/cpp/connection/write_manifest.h"
#include "client/cpp/launch/autostart.h"
#include "common/base/status.h"
#include "common/os/process_limits.h"
#include "common/protocol/wire/wire.h"
#include "ema/v1/service.pb.h"

namespace ema {
namespace {

// If the daemon ends the call early, its answer says why.
template <class Request>
void WriteData(Call& call, std::span<const StreamedTensor> tensors) {
  Request request;
  WriteByteStream(tensors, [&](std::string& data) {
    request.mutable_data()->swap(data);
    return call.Write(request, false) ? absl::OkStatus() : absl::AbortedError("");
  }).IgnoreError();
}

void WritePatches(Call& call, const std::vector<Patch>& patches, uint64_t checksum) {
  v1::PushRequest request;
  v1::Changes& changes = *request.mutable_changes();
  int64_t bytes = 0;
  for (const auto& [offset, unit, data] : patches) {
    v1::Patch& patch = *changes.add_patches();
    patch.set_offset(offset);
    patch.set_unit(unit);
    patch.set_data(data.data(), data.size());
    bytes += static_cast<int64_t>(patch.ByteSizeLong());
    if (bytes < kMessageBytes) continue;
    if (!call.Write(request, false)) return;
    changes.Clear();
    bytes = 0;
  }
  changes.set_checksum(checksum);
  call.Write(request, true);
}

}  // namespace

Session::Session(std::shared_ptr<Channel> channel, TrackerOptions options, Manifest manifest)
    : channel_(std::move(channel)), options_(std::move(options)), manifest_(std::move(manifest)) {}

absl::StatusOr<std::unique_ptr<Session>> Session::Open(const Client& client,
                                                       const TrackerOptions& options,
                                                       const TrackedModel& model,
                                                       const InitialState& initial,
                                                       uint64_t replaced, const Notify& notify) {
  // Before the daemon changes anything. For the sockets, the slots and two versions; and for a
  // new connection, whose threads leave room for the tracker's own few.
  EMA_RETURN_IF_ERROR(CheckFreeDescriptors(8 + 2 * static_cast<int>(options.tracks.size())));
  EMA_RETURN_IF_ERROR(PrepareThreads(GrpcThreads()));
  EMA_ASSIGN_OR_RETURN(const std::string device, NameShadowDevice(options, model));
  std::unique_ptr<Session> session(new Session(client.daemons_[0], options, initial.manifest));
  Channel& channel = *session->channel_;
  const Patience patience{options.client.timeout, options.client.check_interrupt};
  EMA_ASSIGN_OR_RETURN(const std::optional<std::string> started,
                       EnsureDaemon(channel, options.daemon_program, patience));
  if (started) notify(Notice::Kind::kDaemonStarted, *started);
  EMA_ASSIGN_OR_RETURN(session->transports_, Transports::Probe(channel, options.transport, device,
                                                               model.gpus(), patience, notify));
  EMA_ASSIGN_OR_RETURN(const uint64_t connection_id,
                       session->Attach(session->attachment_, patience));

  v1::RegisterRequest request = session->Header(initial, connection_id);
  v1::RegisterHeader& header = *request.mutable_header();
  header.set_shadow_device(device);
  header.set_run_id(initial.run_id);
  // A tracker that has lost its model to another must not take it back by loading a state.
  header.set_if_exists(replaced != 0 ? v1::IF_EXISTS_ERROR
                                     : static_cast<v1::IfExists>(options.if_exists));
  if (header.has_state()) header.mutable_state()->set_tracker_id(replaced);
  Patience named = patience;
  named.call_id = initial.call_id;
  EMA_ASSIGN_OR_RETURN(const v1::RegisterResponse response,
                       session->Register(request, initial, named));
  session->safe_step_ = initial.step;

  session->welcome_ = {response.run_id(), response.tracker_id(),   response.resumed(),
                       response.step(),   response.samples(),      /*rules=*/{},
                       response.since(),  response.max_step_gap(), response.lineage()};
  for (const TensorSpec& tensor : session->manifest_)
    session->welcome_.rules.push_back(tensor.rule);
  notify(Notice::Kind::kInfo,
         absl::StrCat(response.resumed() ? "resumed" : "registered", " at step ", response.step(),
                      " with ", channel.address().text, "; its shadow is ",
                      DtypeName(options.shadow_dtype), " on ",
                      response.gpu_uuid().empty() ? response.device()
                                                  : absl::StrCat("the daemon's ", response.device(),
                                                                 " (", response.gpu_uuid(), ")")));
  for (const std::string& warning : response.warnings()) notify(Notice::Kind::kWarning, warning);
  if (options.transport == Transport::kDelta && initial.tracks.empty() && !response.resumed()) {
    session->EncodeRegistration(initial);
  }
  session->transports_->SetShadowGpu(response.gpu_uuid());
  EMA_RETURN_IF_ERROR(session->ProbeGpus(model.gpus(), patience, notify));
  return session;
}

absl::Status Session::GiveUp(const Client& client, uint64_t call_id, const Patience& patience) {
  return client.daemons_[0]->GiveUp(call_id, patience);
}

absl::Status Session::ProbeGpus(const std::set<int>& gpus, const Patience& patience,
                                const Notify& notify) {
  const MutexLock lock(link_mutex_);
  return transports_->ProbeGpus(gpus, patience, notify);
}

absl::StatusOr<uint64_t> Session::Attach(std::unique_ptr<Call>& attachment,
                                         const Patience& patience) {
  if (const LocalLink* link = transports_->link()) return link->id();
  EMA_ASSIGN_OR_RETURN(attachment, channel_->Start("Attach", patience));
  v1::AttachResponse response;
  if (!attachment->Read(response)) EMA_RETURN_IF_ERROR(attachment->Finish());
  return response.connection_id();
}

v1::RegisterRequest Session::Header(const InitialState& initial, uint64_t connection_id) const {
  v1::RegisterRequest request;
  v1::RegisterHeader& header = *request.mutable_header();
  header.set_name(options_.name);
  for (const TrackSpec& track : options_.tracks) *header.add_tracks() = ToWire(track);
  header.set_tensor_count(std::ssize(initial.manifest));
  header.set_shadow_dtype(ToWire(options_.shadow_dtype));
  header.set_connection_id(connection_id);
  header.set_transient(options_.transient);
  header.set_send_version(KeepsVersions());
  if (initial.tracks.empty()) return request;
  v1::SavedState& state = *header.mutable_state();
  state.set_step(initial.step);
  state.set_samples(initial.samples);
  state.set_lineage(initial.lineage);
  for (const TrackProgress& track : initial.tracks) *state.add_tracks() = ToWire(track);
  return request;
}

absl::StatusOr<v1::RegisterResponse> Session::Register(const v1::RegisterRequest& header,
                                                       const InitialState& initial,
                                                       const Patience& patience) {
  EMA_ASSIGN_OR_RETURN(const std::unique_ptr<Call> call,
                       channel_->Start("Register", channel_->WhileAtWork(patience)));
  call->Write(header, false);
  WriteManifest(*call, initial.manifest);
  WriteData<v1::RegisterRequest>(*call, initial.data);
  v1::RegisterResponse response;
  EMA_RETURN_IF_ERROR(call->Complete(response));
  if (response.rules_size() != std::ssize(manifest_)) {
    return absl::InternalError("the daemon sent no rules");
  }
  for (int i = 0; i < response.rules_size(); ++i) {
    EMA_ASSIGN_OR_RETURN(manifest_[i].rule, FromWire(response.rules(i)));
  }
  answered_step_ = response.step();
  answered_samples_ = response.samples();
  if (header.header().send_version()) kept_ = transports_->link()->TakeVersion(0);
  return response;
}

bool Session::KeepsVersions() const {
  return transports_->shares_memory() && transports_->shadow_gpu().empty();
}

void Session::Conclude(const PushJob& job) {
  if (!job.plan || !KeepsVersions() || kept_job_ == job.number) return;
  std::optional<KeptVersion> version =
      transports_->link()->TakeVersion(static_cast<uint32_t>(job.number));
  if (job.slot->Word(job.number).state() == PushState::kCommitted) Keep(job, std::move(version));
}

void Session::Keep(const PushJob& job, std::optional<KeptVersion> version) {
  kept_job_ = job.number;
  answered_step_ = job.step;
  answered_samples_ = job.samples;
  // Past one that is missing, the rules are not known either.
  const bool has_rules = version && version->rules.size() == manifest_.size();
  if (!kept_ && !has_rules) return;
  kept_ = std::move(version);
  for (size_t i = 0; has_rules && i < manifest_.size(); ++i) manifest_[i].rule = kept_->rules[i];
}

absl::Status Session::Share(const PushJob& job, v1::SharedWeights& shared,
                            const Patience& patience) {
  const Slot& slot = *job.slot;
  std::vector regions(job.plan->lent_regions.begin(), job.plan->lent_regions.end());
  regions.push_back(slot.region);
  for (const auto& [ordinal, part] : slot.gpus) {
    if (part.region) regions.push_back(part.region);
  }
  LocalLink& link = *transports_->link();
  EMA_RETURN_IF_ERROR(link.Offer(regions, transports_->shadow_gpu(), patience));

  shared.set_connection_id(link.id());
  shared.set_send_version(KeepsVersions());
  shared.mutable_commit()->set_region_id(slot.region->id);
  shared.mutable_commit()->set_ticket(static_cast<uint32_t>(job.number));
  for (const CapturePlan::Place& place : job.plan->places) {
    const SharedRegion& staging =
        place.gpu == kOnHost ? *slot.region : *slot.gpus.at(place.gpu).region;
    v1::TensorLocation& location = *shared.add_tensors();
    location.set_region_id(place.region_id == 0 ? staging.id : place.region_id);
    location.set_offset(place.offset);
    location.mutable_strides()->Add(place.strides.begin(), place.strides.end());
  }
  return absl::OkStatus();
}

void Session::EncodeRegistration(const InitialState& initial) {
  std::vector<StreamedTensor> pushed;
  auto data = initial.data.begin();
  for (const TensorSpec& tensor : initial.manifest) {
    if (IsPushed(tensor.rule)) pushed.push_back(*data);
    if (tensor.rule != Rule::kIgnore) ++data;
  }
  encoder_.Absorb(pushed);
  encoded_step_ = 0;
}

void Session::Encode(const PushJob& job) {
  base_step_ = encoder_.Absorb(job.plan->Data(*job.slot)) ? encoded_step_ : std::nullopt;
  encoded_step_ = job.step;
}

absl::Status Session::PushDelta(v1::PushRequest& request, const Patience& patience,
                                v1::PushResponse& response) {
  const uint64_t checksum = Checksum(encoder_.flat());
  for (const bool whole : {false, true}) {
    v1::Delta& delta = *request.mutable_header()->mutable_delta();
    delta.Clear();
    if (base_step_ && !whole) delta.set_base_step(*base_step_);
    EMA_ASSIGN_OR_RETURN(const std::unique_ptr<Call> call, channel_->Start("Push", patience));
    call->Write(request, false);
    WritePatches(*call, whole ? encoder_.Whole() : encoder_.Changes(), checksum);
    EMA_RETURN_IF_ERROR(call->Complete(response));
    if (response.outcome() != v1::PUSH_OUTCOME_NEEDS_WEIGHTS) return absl::OkStatus();
  }
  return absl::InternalError("the whole weights arrived with another checksum than they left with");
}

absl::StatusOr<Session::Answer> Session::Push(const PushJob& job, Patience patience) {
  v1::PushRequest request;
  v1::PushHeader& header = *request.mutable_header();
  header.set_name(options_.name);
  header.set_tracker_id(welcome_.tracker_id);
  header.set_step(job.step);
  header.set_previous_step(job.previous_step);
  header.set_samples(job.samples);
  header.set_trainer_wait_seconds(job.times.wait_seconds);
  header.set_trainer_stall_seconds(job.times.stall_seconds);
  for (const auto& [track, decay] : job.decays) (*header.mutable_decays())[track] = decay;

  std::vector<StreamedTensor> data;
  if (job.plan) {
    header.set_lent(!job.plan->lent.empty());
    for (const auto& [tensor, rule] : job.plan->rule_changes) {
      v1::RuleChange& change = *header.add_rule_changes();
      change.set_tensor(static_cast<int64_t>(tensor));
      change.set_rule(ToWire(rule));
    }
  }
  if (job.plan && transports_->shares_memory()) {
    const absl::Status shared = Share(job, *header.mutable_shared(), patience);
    if (IsRefusalOfGpuMemory(shared)) {
      transports_->GiveUpOnGpus();
      return Answer{.warnings = {absl::StrCat("step ", job.step, " is left out of the average: ",
                                              shared.message(), "; later steps go through shm")}};
    }
    EMA_RETURN_IF_ERROR(shared);
    // Once the daemon has read a loan, it is the one that waits.
    patience.made_progress = [word = job.slot->Word(job.number),
                              seen = job.slot->Word(job.number).progress()]() mutable {
      const uint32_t before = std::exchange(seen, word.progress());
      return seen != before || word.state() == PushState::kRead;
    };
  } else if (job.plan) {
    if (job.slot->Word(job.number).state() == PushState::kRevoked) return Answer{};
    data = job.plan->Data(*job.slot);
  }
  // Both have the daemon at work before it reads any weight.
  if (header.rule_changes_size() > 0 || job.as_delta) patience = channel_->WhileAtWork(patience);

  v1::PushResponse response;
  absl::Status status;
  if (job.as_delta) {
    status = PushDelta(request, patience, response);
  } else {
    EMA_ASSIGN_OR_RETURN(const std::unique_ptr<Call> call, channel_->Start("Push", patience));
    call->Write(request, data.empty());
    WriteData<v1::PushRequest>(*call, data);
    status = call->Complete(response);
  }
  if (absl::IsNotFound(status))
    return AboutModel(absl::NotFoundError("it was deleted"), options_.name);
  EMA_RETURN_IF_ERROR(status);
  answered_step_ = job.step;
  answered_samples_ = job.samples;
  if (response.has_durable_step()) safe_step_ = response.durable_step();
  return Answer{response.outcome() == v1::PUSH_OUTCOME_APPLIED,
                response.outcome() == v1::PUSH_OUTCOME_REJECTED,
                {response.warnings().begin(), response.warnings().end()}};
}

absl::Status Session::Finish(bool failed, const TrainerTimes& times, const Patience& patience,
                             const Notify& notify) {
  v1::FinishRequest request;
  request.set_name(options_.name);
  request.set_tracker_id(welcome_.tracker_id);
  request.set_failed(failed);
  request.set_trainer_wait_seconds(times.wait_seconds);
  request.set_trainer_stall_seconds(times.stall_seconds);
  v1::FinishResponse response;
  EMA_RETURN_IF_ERROR(
      channel_->Unary("Finish", request, response, channel_->WhileAtWork(patience)));
  finished_ = true;
  if (!response.checkpoint_error().empty()) {
    notify(Notice::Kind::kNotDurable,
           "its last average is only in the daemon's memory: " + response.checkpoint_error());
  }
  return absl::OkStatus();
}

}  // namespace ema
