#include "client/cpp/session/session.h"

#include <algorithm>
#include <utility>

#include "client/cpp/connection/pull.h"
#include "client/cpp/connection/warning.h"
#include "client/cpp/connection/write_manifest.h"
#include "client/cpp/launch/autostart.h"
#include "client/cpp/session/offers.h"
#include "common/base/status.h"
#include "common/base/typed.h"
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

absl::StatusOr<v1::PushResponse> PushData(Channel& channel, const v1::PushRequest& header,
                                          std::span<const StreamedTensor> data,
                                          const Patience& patience) {
  EMA_ASSIGN_OR_RETURN(const std::unique_ptr<Call> call, channel.Start("Push", patience));
  call->Write(header, data.empty());
  WriteData<v1::PushRequest>(*call, data);
  v1::PushResponse response;
  EMA_RETURN_IF_ERROR(call->Complete(response));
  return response;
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

// At the default address, the daemon has the settings of whichever job came first.
void WarnIfNotDurable(const Address& address, const Notify& notify) {
  // If this process has a word on it, IgnoredVariables says whether the daemon agrees.
  if (!address.is_default || !Variable("EMA_SIDECAR_NO_CHECKPOINTS").empty()) return;
  const std::string text = absl::StrCat(
      "the daemon at ", address.text,
      " runs with --no-checkpoints or $EMA_SIDECAR_NO_CHECKPOINTS, ",
      "so the average is lost when it ends, and any earlier run of that name comes back. Save it ",
      "with `emactl pull`; after `emactl stop --force`, the next run starts a daemon of its own");
  if (IsFirstTime(text)) notify(Notice::Kind::kHousekeeping, text);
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
  const Patience patience = PatienceOf(options.client);
  EMA_RETURN_IF_ERROR(session->EnsureDaemon(patience, notify));
  EMA_ASSIGN_OR_RETURN(const auto ignored, IgnoredVariables(*session->channel_, patience));
  for (const auto& [variable, warning] : ignored) {
    if (IsFirstTime(warning)) notify(Notice::Kind::kHousekeeping, warning);
  }
  EMA_ASSIGN_OR_RETURN(session->transports_,
                       Transports::Probe(*session->channel_, options.transport, device,
                                         model.gpus(), patience, notify));

  v1::RegisterRequest request = session->Header(initial);
  v1::RegisterHeader& header = *request.mutable_header();
  header.set_shadow_device(device);
  header.set_run_id(initial.run_id);
  // A tracker that has lost its model to another must not take it back by loading a state.
  header.set_if_exists(replaced != 0 ? v1::IF_EXISTS_ERROR
                                     : static_cast<v1::IfExists>(options.if_exists));
  if (header.has_state()) header.mutable_state()->set_tracker_id(replaced);
  if (initial.go_back_to > 0) {
    header.set_if_exists(v1::IF_EXISTS_RESUME);
    header.mutable_go_back()->set_step(initial.go_back_to);
    header.mutable_go_back()->set_tracker_id(replaced);
  }
  Patience named = patience;
  named.call_id = initial.call_id;
  EMA_ASSIGN_OR_RETURN(const v1::RegisterResponse response,
                       session->Register(request, initial, named));
  session->safe_step_ = initial.step;

  session->welcome_ = {response.run_id(), response.tracker_id(),   response.resumed(), /*rules=*/{},
                       response.since(),  response.max_step_gap(), response.lineage()};
  session->welcome_.checkpoint_steps = {response.checkpoint_steps().begin(),
                                        response.checkpoint_steps().end()};
  for (const TensorSpec& tensor : session->manifest_)
    session->welcome_.rules.push_back(tensor.rule);
  notify(Notice::Kind::kInfo,
         absl::StrCat(response.resumed() ? "resumed" : "registered", " at step ", response.step(),
                      " with ", session->address(), "; its shadow is ",
                      DtypeName(options.shadow_dtype), " on ",
                      response.gpu_uuid().empty() ? response.device()
                                                  : absl::StrCat("the daemon's ", response.device(),
                                                                 " (", response.gpu_uuid(), ")")));
  for (const std::string& warning : response.warnings()) notify(Notice::Kind::kWarning, warning);
  session->TellOfDisk(response.disk_warning(), notify);
  if (response.in_memory_only()) WarnIfNotDurable(session->channel_->address(), notify);
  if (options.transport == Transport::kDelta && initial.tracks.empty() && !response.resumed()) {
    // The daemon has these weights as step 0, so even the first push is only a delta.
    std::vector<StreamedTensor> weights;
    for (const auto& [tensor, data] : initial.Pushed()) weights.push_back(data);
    session->encoder_.Absorb(weights);
    session->encoded_step_ = 0;
  }
  session->transports_->SetShadowGpu(response.gpu_uuid());
  EMA_RETURN_IF_ERROR(session->ProbeGpus(model.gpus(), patience, notify));
  return session;
}

absl::Status Session::EnsureDaemon(const Patience& patience, const Notify& notify) const {
  EMA_ASSIGN_OR_RETURN(const std::string started,
                       ema::EnsureDaemon(*channel_, options_.daemon_program, patience));
  if (!started.empty()) notify(Notice::Kind::kDaemonStarted, started);
  return absl::OkStatus();
}

void Session::TellOfDisk(const std::string& warning, const Notify& notify) const {
  if (!warning.empty() && IsFirstTime("the disk at " + address())) {
    notify(Notice::Kind::kHousekeeping, warning);
  }
}

absl::Status Session::ProbeGpus(const std::set<int>& gpus, const Patience& patience,
                                const Notify& notify) {
  const MutexLock lock(link_mutex_);
  return transports_->ProbeGpus(gpus, patience, notify);
}

v1::RegisterRequest Session::Header(const InitialState& initial) const {
  v1::RegisterRequest request;
  v1::RegisterHeader& header = *request.mutable_header();
  header.set_name(options_.name);
  for (const TrackSpec& track : options_.tracks) *header.add_tracks() = ToWire(track);
  header.set_tensor_count(std::ssize(initial.manifest));
  header.set_shadow_dtype(ToWire(options_.shadow_dtype));
  header.set_transient(options_.transient);
  header.set_send_version(KeepsVersions());
  header.set_in_place(true);
  if (initial.tracks.empty()) return request;
  v1::SavedState& state = *header.mutable_state();
  state.set_step(initial.step);
  state.set_samples(initial.samples);
  state.set_lineage(initial.lineage);
  for (const TrackProgress& track : initial.tracks) *state.add_tracks() = ToWire(track);
  return request;
}

absl::StatusOr<v1::RegisterResponse> Session::Register(v1::RegisterRequest request,
                                                       const InitialState& initial,
                                                       const Patience& patience) {
  const LocalLink* link = transports_->link();
  std::unique_ptr<Call> attachment;
  v1::AttachResponse attached;
  if (link == nullptr) {
    // Without the call's id, by which the daemon is asked about the registration alone.
    EMA_ASSIGN_OR_RETURN(attachment,
                         channel_->Start("Attach", {patience.timeout, patience.check_interrupt}));
    EMA_RETURN_IF_ERROR(attachment->Expect(attached, "connection"));
  }
  request.mutable_header()->set_connection_id(link != nullptr ? link->id()
                                                              : attached.connection_id());
  EMA_ASSIGN_OR_RETURN(const std::unique_ptr<Call> call,
                       channel_->Start("Register", channel_->WhileAtWork(patience)));
  call->Write(request, false);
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
  answered_ = {response.step(), response.samples()};
  attachment_ = std::move(attachment);
  return response;
}

absl::Status Session::Rejoin(const KeptVersion* version,
                             const std::optional<PushedWeights>& unfinished,
                             const Patience& patience) {
  TendBlocks();
  const MutexLock lock(link_mutex_);
  if (lost_daemon_ && transports_->link()->HasEnded()) {
    absl::StatusOr<std::unique_ptr<LocalLink>> link = LocalLink::Connect(*channel_, patience);
    if (absl::IsNotFound(link.status())) return absl::UnavailableError(link.status().message());
    EMA_RETURN_IF_ERROR(link.status());
    transports_->Relink(*std::move(link));
  }
  InitialState initial{manifest_};
  if (version != nullptr) {
    EMA_ASSIGN_OR_RETURN(initial, FromKeptVersion(*version, manifest_, options_.shadow_dtype));
    initial.lineage = welcome_.lineage;
    initial.step = answered_.step;
    initial.samples = answered_.samples;
  }
  v1::RegisterRequest request = Header(initial);
  v1::RegisterHeader& header = *request.mutable_header();
  header.set_shadow_device("cpu");  // Only such a version is kept.
  header.mutable_recovery()->set_run_id(welcome_.run_id);
  header.mutable_recovery()->set_tracker_id(welcome_.tracker_id);
  header.mutable_recovery()->set_since(welcome_.since);
  std::vector<std::shared_ptr<const SharedRegion>> buffers;
  if (version != nullptr && unfinished) {
    EMA_ASSIGN_OR_RETURN(
        buffers, OfferUnfinishedStep(*transports_, *version, *unfinished,
                                     *header.mutable_recovery()->mutable_unfinished(), patience));
  }
  if (version != nullptr) {
    EMA_RETURN_IF_ERROR(
        OfferBlocks(*transports_, blocks_, *header.mutable_recovery(), buffers, patience));
  }
  const absl::StatusOr<v1::RegisterResponse> response = Register(request, initial, patience);
  if (!std::exchange(buffers, {}).empty())
    transports_->link()->Offer({}, "", patience).IgnoreError();
  if (absl::IsNotFound(response.status())) {
    return AboutModel(
        absl::NotFoundError("it was deleted, or its daemon was restarted with no checkpoint of "
                            "this run; load_state_dict starts it again from a saved state"),
        options_.name);
  }
  EMA_RETURN_IF_ERROR(response.status());
  if (response->gpu_uuid() != transports_->shadow_gpu()) transports_->GiveUpOnGpus();
  if (lost_daemon_.exchange(false)) blocks_.clear();
  return absl::OkStatus();
}

bool Session::HasLostDaemon() {
  const LocalLink* link = transports_->link();
  if (link != nullptr && link->HasEnded()) lost_daemon_ = true;
  return lost_daemon_ && !finished_;
}

absl::StatusOr<bool> Session::IsRunning(const Patience& patience) const {
  v1::StatsRequest request;
  request.set_name(options_.name);
  v1::StatsResponse response;
  EMA_RETURN_IF_ERROR(channel_->Unary("Stats", request, response, patience));
  return response.models_size() == 1 && response.models(0).state() == v1::RUN_STATE_RUNNING;
}

absl::StatusOr<Snapshot> Session::PullSome(const std::string& track, std::optional<Dtype> dtype,
                                           const std::vector<uint32_t>& positions,
                                           const Patience& patience) const {
  v1::SnapshotRequest request = RequestFor(options_.name, {track, dtype});
  request.set_tracker_id(welcome_.tracker_id);
  // All of a track can be mapped, where a part would be copied.
  if (dtype || !KeepsVersions()) {
    request.mutable_positions()->Add(positions.begin(), positions.end());
  }
  return Pull(*channel_, std::move(request), patience);
}

std::optional<KeptVersion> Session::TakeVersion(uint32_t ticket) {
  const MutexLock lock(link_mutex_);
  return KeepsVersions() ? transports_->link()->TakeVersion(ticket) : std::nullopt;
}

void Session::TendBlocks() {
  if (!KeepsVersions() || !FindArchived(options_.tracks, ArchiveKind::kBlocks)) return;
  const MutexLock lock(link_mutex_);
  for (KeptBlock& block : transports_->link()->TakeBlocks()) blocks_.push_back(std::move(block));
  std::erase_if(blocks_, std::mem_fn(&KeptBlock::IsDone));
}

bool Session::NoteCommit(const Position& position, const std::vector<Rule>& rules) {
  answered_ = position;
  if (rules.size() != manifest_.size()) return false;
  for (size_t i = 0; i < rules.size(); ++i) manifest_[i].rule = rules[i];
  return true;
}

void Session::Encode(const PushJob& job) {
  base_step_ = encoder_.Absorb(job.plan->Data(*job.loan.slot())) ? encoded_step_ : std::nullopt;
  encoded_step_ = job.header.step;
}

absl::StatusOr<v1::PushResponse> Session::PushDelta(v1::PushRequest& request,
                                                    const Patience& patience) {
  const uint64_t checksum = Checksum(encoder_.flat());
  for (const bool whole : {false, true}) {
    v1::Delta& delta = *request.mutable_header()->mutable_delta();
    delta.Clear();
    if (base_step_ && !whole) delta.set_base_step(*base_step_);
    EMA_ASSIGN_OR_RETURN(const std::unique_ptr<Call> call, channel_->Start("Push", patience));
    call->Write(request, false);
    WritePatches(*call, whole ? encoder_.Whole() : encoder_.Changes(), checksum);
    v1::PushResponse response;
    EMA_RETURN_IF_ERROR(call->Complete(response));
    if (response.outcome() != v1::PUSH_OUTCOME_NEEDS_WEIGHTS) return response;
  }
  return absl::InternalError("the whole weights arrived with another checksum than they left with");
}

v1::PushRequest Session::Header(const PushHeader& push) const {
  v1::PushRequest request;
  v1::PushHeader& header = *request.mutable_header();
  header.set_name(options_.name);
  header.set_tracker_id(welcome_.tracker_id);
  header.set_step(push.step);
  header.set_previous_step(push.previous_step);
  header.set_samples(push.samples);
  header.set_trainer_wait_seconds(push.times.wait_seconds);
  header.set_trainer_stall_seconds(push.times.stall_seconds);
  header.set_busy(push.busy);
  header.mutable_decays()->insert(push.decays.begin(), push.decays.end());
  return request;
}

absl::StatusOr<Session::Answer> Session::Push(const PushJob& job, Patience patience) {
  v1::PushRequest request = Header(job.header);
  v1::PushHeader& header = *request.mutable_header();
  header.set_lent(job.loan.reader() != Loan::Reader::kNobody);
  header.set_lent_share(static_cast<double>(job.plan->lent_bytes) /
                        static_cast<double>(std::max<int64_t>(job.plan->bytes, 1)));
  header.set_not_lent(job.plan->not_lent);
  for (const PushHeader& one : skipped_) {
    if (one.step == job.header.step) break;
    v1::SkippedPush& skipped = *header.add_skipped();
    skipped.set_step(one.step);
    skipped.set_samples(one.samples);
    skipped.mutable_decays()->insert(one.decays.begin(), one.decays.end());
  }
  for (const auto& [tensor, rule] : job.plan->rule_changes) {
    v1::RuleChange& change = *header.add_rule_changes();
    change.set_tensor(static_cast<int64_t>(tensor));
    change.set_rule(ToWire(rule));
  }
  std::vector<StreamedTensor> data;
  if (transports_->shares_memory()) {
    header.mutable_shared()->set_send_version(KeepsVersions());
    const absl::Status shared = OfferPush(*transports_, job, *header.mutable_shared(), patience);
    if (IsRefusalOfGpuMemory(shared)) {
      transports_->GiveUpOnGpus();
      return Answer{.warnings = {absl::StrCat("step ", job.header.step,
                                              " is left out of the average: ", shared.message(),
                                              "; later steps go through shm")}};
    }
    EMA_RETURN_IF_ERROR(shared);
    patience.made_progress = job.loan.WatchProgress();
  } else {
    if (job.loan.is_revoked()) return Answer{};
    data = job.plan->Data(*job.loan.slot());
  }
  // The commit word shows only the work on its weights, and none on rules or new buffers.
  patience = channel_->WhileAtWork(patience);
  absl::StatusOr<Answer> answer = Hear(job.as_delta ? PushDelta(request, patience)
                                                    : PushData(*channel_, request, data, patience));
  if (!answer.ok()) return answer;
  answered_ = job.header;
  skipped_.clear();
  return answer;
}

absl::StatusOr<Session::Answer> Session::Repeat(const PushHeader& header,
                                                const Patience& patience) {
  return Hear(PushData(*channel_, Header(header), {}, patience));
}

void Session::Skip(const PushHeader& header) {
  if (!skipped_.empty() && (skipped_.back().step == header.step ||
                            (skipped_.back().decays.empty() && header.decays.empty()))) {
    skipped_.pop_back();  // This one says all that it does.
  }
  skipped_.push_back(header);
}

absl::Status Session::ReportSkip(const PushHeader& header, const Patience& patience) {
  v1::PushRequest request = Header(header);
  request.mutable_header()->set_is_skipped(true);
  return PushData(*channel_, request, {}, patience).status();
}

absl::StatusOr<Session::Answer> Session::Hear(const absl::StatusOr<v1::PushResponse>& response) {
  if (absl::IsNotFound(response.status()))
    return AboutModel(absl::NotFoundError("it was deleted"), options_.name);
  EMA_RETURN_IF_ERROR(response.status());
  if (response->has_durable_step()) safe_step_ = response->durable_step();
  return Answer{response->outcome() == v1::PUSH_OUTCOME_APPLIED,
                response->outcome() == v1::PUSH_OUTCOME_REJECTED,
                {response->warnings().begin(), response->warnings().end()},
                response->disk_warning(),
                response->made_casts()};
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
  TellOfDisk(response.disk_warning(), notify);
  if (!response.checkpoint_error().empty()) {
    notify(Notice::Kind::kNotDurable,
           "its last average is only in the daemon's memory: " + response.checkpoint_error());
  }
  return absl::OkStatus();
}

}  // namespace ema
