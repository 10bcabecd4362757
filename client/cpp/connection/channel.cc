#include "client/cpp/connection/channel.h"

#include <google/protobuf/empty.pb.h>
#include <google/protobuf/wrappers.pb.h>
#include <grpc/grpc_security_constants.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/impl/codegen/proto_utils.h>
#include <grpcpp/security/credentials.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <optional>
#include <thread>
#include <utility>

#include "absl/strings/match.h"
#include "client/cpp/connection/releases.h"
#include "client/cpp/connection/warning.h"
#include "common/base/mutex.h"
#include "common/base/random_id.h"
#include "common/base/reason.h"
#include "common/base/release.h"
#include "common/base/status.h"
#include "common/base/stopwatch.h"
#include "common/base/typed.h"
#include "common/os/process_limits.h"
#include "common/protocol/fd_socket.h"
#include "common/protocol/secrets/secrets.h"
#include "common/protocol/wire/grpc_status.h"
#include "ema/v1/service.pb.h"

namespace ema {
namespace {

using Codec = grpc::SerializationTraits<Message>;

// For the health checks that find out why a daemon hangs up.
constexpr double kDiagnosisSeconds = 2;

std::atomic<bool> forked = false;

std::string HowOneStarts(const Address& address) {
  if (!address.is_default || IsListening(address.path)) return "";
  return absl::StrCat("; a tracker starts one, and so does a reader if there are runs in ",
                      DefaultStateDir(address));
}

// Credentials, with their files read.
struct Secrets {
  std::string token;
  std::optional<grpc::SslCredentialsOptions> tls;
  bool trusts_anyone = false;  // TLS that checks nothing, for a health check that sends no secret.
};

std::shared_ptr<grpc::ChannelCredentials> CredentialsOf(const Secrets& secrets) {
  if (secrets.tls) return grpc::SslCredentials(*secrets.tls);
  if (!secrets.trusts_anyone) return grpc::InsecureChannelCredentials();
  grpc::experimental::TlsChannelCredentialsOptions options;
  options.set_verify_server_certs(false);
  options.set_check_call_host(false);
  options.set_certificate_verifier(std::make_shared<grpc::experimental::NoOpCertificateVerifier>());
  return grpc::experimental::TlsCredentials(options);
}

absl::StatusOr<Secrets> LoadSecrets(const Address& address, const Credentials& given) {
  Secrets secrets;
  EMA_ASSIGN_OR_RETURN(secrets.token,
                       FindToken(given.token, given.token_file, "EMA_SIDECAR_TOKEN"));
  if (address.is_local()) return secrets;
  const std::string ca = GivenOrVariable(given.tls_ca, "EMA_SIDECAR_TLS_CA");
  EMA_ASSIGN_OR_RETURN(const TlsIdentity identity,
                       ReadTlsIdentity(GivenOrVariable(given.tls_cert, "EMA_SIDECAR_TLS_CERT"),
                                       GivenOrVariable(given.tls_key, "EMA_SIDECAR_TLS_KEY")));
  if (!ca.empty() || !identity.key.empty()) {
    secrets.tls = {.pem_private_key = identity.key, .pem_cert_chain = identity.certificates};
  }
  if (!ca.empty() && Keyword(ca) != "system") {
    EMA_ASSIGN_OR_RETURN(secrets.tls->pem_root_certs, ReadCertificates(ca));
  }
  if (secrets.tls || secrets.token.empty() || StaysOnMachine(address)) return secrets;
  return absl::UnauthenticatedError(
      absl::StrCat("a token is not sent to ", address.text,
                   " as plain text; set $EMA_SIDECAR_TLS_CA to use TLS"));
}

void WarnOfExpiry(const std::string& warning) {
  if (!warning.empty()) PrintWarningOnce(warning);
}

void CheckOwnCertificates(const Secrets& secrets) {
  if (!secrets.tls) return;
  WarnOfExpiry(ChainExpiry(secrets.tls->pem_cert_chain, "this client's TLS certificate"));
  WarnOfExpiry(AuthoritiesExpiry(secrets.tls->pem_root_certs,
                                 "the certificate of the TLS authority that this client trusts"));
}

// What gRPC may touch until a call's last operation has completed.
struct CallState {
  std::shared_ptr<grpc::Channel> channel;
  grpc::CompletionQueue queue;
  grpc::ClientContext context;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream;
  grpc::ByteBuffer buffer;
  grpc::Status status;

  ~CallState() {
    queue.Shutdown();
    void* tag = nullptr;
    bool ok = false;
    while (queue.Next(&tag, &ok)) {
    }
  }

  // Whether the operation under way completed within one slice, and if so, how.
  bool Poll(bool& ok) {
    void* tag = nullptr;
    const gpr_timespec deadline = gpr_time_add(
        gpr_now(GPR_CLOCK_MONOTONIC), gpr_time_from_millis(kWaitSlice.count(), GPR_TIMESPAN));
    return queue.AsyncNext(&tag, &ok, deadline) == grpc::CompletionQueue::GOT_EVENT;
  }
};

class GrpcChannel final : public Channel {
 public:
  GrpcChannel(Address address, Secrets secrets, bool is_probe = false)
      : address_(std::move(address)), secrets_(std::move(secrets)), is_probe_(is_probe) {}

  const Address& address() const override { return address_; }
  const std::string& token() const override { return secrets_.token; }

  absl::StatusOr<std::unique_ptr<Call>> Start(const std::string& rpc, Patience patience) override {
    return StartMethod("/ema.v1.EmaService/" + rpc, std::move(patience));
  }

  absl::Status Reconnecting(absl::FunctionRef<absl::Status()> attempt) override {
    EMA_RETURN_IF_ERROR(CheckNotForked());
    const std::shared_ptr<grpc::Channel> old = Existing();
    absl::Status status = attempt();
    const bool was_dead = old && Existing() != old && absl::IsUnavailable(status);
    return was_dead && !IsTimeout(status) ? attempt() : status;
  }

  absl::Status CheckHealth(const Patience& patience) override {
    // These have the wire form of grpc.health.v1's messages, which would clash with a user's copy.
    constexpr int kServing = 1;
    google::protobuf::Int32Value status;
    EMA_RETURN_IF_ERROR(Reconnecting([&]() -> absl::Status {
      EMA_ASSIGN_OR_RETURN(const std::unique_ptr<Call> call,
                           StartMethod("/grpc.health.v1.Health/Check", patience));
      call->Write(google::protobuf::Empty(), true);
      return call->Complete(status);
    }));
    if (status.value() == kServing) return absl::OkStatus();
    return Because(kNotServing, absl::UnavailableError(absl::StrCat("the daemon at ", address_.text,
                                                                    " is not serving")));
  }

  // A channel that has failed refuses calls until its back-off ends, so the next call gets a new
  // one.
  void Forget(const std::shared_ptr<grpc::Channel>& failed) {
    const MutexLock lock(mutex_);
    if (channel_ == failed) channel_.reset();
  }

  // From now on, a daemon that hangs up has ended, and needs no probes.
  void NoteAnswer(const grpc::ClientContext& context) {
    has_answered_ = true;
    if (!secrets_.tls || is_probe_ || !IsExpiryCheckDue()) return;
    CheckOwnCertificates(secrets_);
    const std::shared_ptr<const grpc::AuthContext> peer = context.auth_context();
    if (!peer) return;
    for (const grpc::string_ref& pem : peer->FindPropertyValues(GRPC_X509_PEM_CERT_PROPERTY_NAME)) {
      WarnOfExpiry(ChainExpiry({pem.data(), pem.size()},
                               "the TLS certificate of the daemon at " + address_.text));
    }
  }

  // gRPC calls every connection that fails UNAVAILABLE. If TLS is the cause, this says how, by
  // finding what else the daemon answers to. Otherwise it is empty.
  std::string TlsFault() const {
    if (address_.is_local() || is_probe_ || (has_answered_ && !secrets_.tls)) return "";
    const auto ask = [&](Secrets secrets) {
      return GrpcChannel(address_, std::move(secrets), true).CheckHealth({kDiagnosisSeconds});
    };
    const auto is_answer = [](const absl::Status& health) {
      return health.ok() || Has(health, kNotServing);
    };
    const auto is_refused = [&] {
      const absl::Status health = ask({.tls = secrets_.tls});
      return !is_answer(health) && !IsTimeout(health);
    };
    // Before and after, so that a daemon that is starting or stopping is not blamed.
    const auto takes_only = [&](const Secrets& other) {
      return is_answer(ask(other)) && is_refused() && is_answer(ask(other));
    };
    if (!is_refused()) return "";
    const Secrets trusting{.trusts_anyone = true};
    if (!secrets_.tls) return takes_only(trusting) ? "it needs TLS; set $EMA_SIDECAR_TLS_CA" : "";
    if (takes_only({.tls = {{secrets_.tls->pem_root_certs}}})) {
      return "it refuses this client's certificate; check $EMA_SIDECAR_TLS_CERT";
    }
    if (takes_only(trusting)) {
      return absl::StrCat("its certificate is not trusted, has expired, or is not for ",
                          address_.host, "; check $EMA_SIDECAR_TLS_CA");
    }
    return takes_only({}) ? "it does not use TLS, and this client is set to" : "";
  }

 private:
  absl::StatusOr<std::unique_ptr<Call>> StartMethod(const std::string& method, Patience patience);

  bool IsExpiryCheckDue() {
    const auto now = std::chrono::steady_clock::now();
    const MutexLock lock(mutex_);
    if (now < next_expiry_check_) return false;
    next_expiry_check_ = now + kExpiryCheckPeriod;
    return true;
  }

  std::shared_ptr<grpc::Channel> Existing() {
    const MutexLock lock(mutex_);
    return channel_;
  }

  std::shared_ptr<grpc::Channel> Current() {
    const MutexLock lock(mutex_);
    if (channel_) return channel_;
    grpc::ChannelArguments arguments;
    arguments.SetMaxReceiveMessageSize(-1);
    arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
    channel_ =
        grpc::CreateCustomChannel(address_.grpc_target(), CredentialsOf(secrets_), arguments);
    return channel_;
  }

  const Address address_;
  const Secrets secrets_;
  const bool is_probe_;
  std::atomic<bool> has_answered_ = false;
  Mutex mutex_;
  std::shared_ptr<grpc::Channel> channel_ ABSL_GUARDED_BY(mutex_);
  std::chrono::steady_clock::time_point next_expiry_check_ ABSL_GUARDED_BY(mutex_);
};

class GrpcCall final : public Call {
 public:
  GrpcCall(GrpcChannel& owner, std::shared_ptr<grpc::Channel> channel, const std::string& method,
           Patience patience)
      : owner_(owner), patience_(std::move(patience)), state_(std::make_unique<CallState>()) {
    state_->channel = std::move(channel);
    if (!owner.token().empty())
      state_->context.AddMetadata(kTokenField, kTokenPrefix + owner.token());
    state_->context.AddMetadata(kReleaseField, Release());
    if (patience_.call_id != 0) {
      state_->context.AddMetadata(kCallField, absl::StrCat(patience_.call_id));
    }
    state_->stream =
        grpc::GenericStub(state_->channel).PrepareCall(&state_->context, method, &state_->queue);
    state_->stream->StartCall(this);
    writable_ = Completed();
  }

  ~GrpcCall() override {
    if (state_) state_->context.TryCancel();
  }

  bool Write(const Message& message, bool last) override {
    if (!state_ || !writable_) return false;
    bool owned = false;
    state_->buffer.Clear();
    Codec::Serialize(message, &state_->buffer, &owned);
    state_->stream->Write(state_->buffer,
                          last ? grpc::WriteOptions().set_last_message() : grpc::WriteOptions(),
                          this);
    const bool written = Completed();
    writable_ = written && !last;
    return written;
  }

  bool Read(Message& message) override {
    if (!state_) return false;
    state_->stream->Read(&state_->buffer, this);
    if (!Completed()) return false;
    owner_.NoteAnswer(state_->context);
    ReadRelease();
    if (Codec::Deserialize(&state_->buffer, &message).ok()) return true;
    Abandon(absl::InternalError("the daemon's answer cannot be parsed"));
    return false;
  }

  absl::Status Finish() override {
    if (state_) {
      state_->stream->Finish(&state_->status, this);
      Completed();
    }
    if (!state_) return abandoned_;
    ReadRelease();
    absl::Status status = WithItsReasons(FromGrpc(state_->status));
    if (absl::IsUnimplemented(status) && status.message().empty()) {
      const std::string mismatch = ReleaseMismatch(owner_.address().text);
      return absl::UnimplementedError(absl::StrCat("the daemon does not know this call",
                                                   mismatch.empty() ? "" : ": ", mismatch));
    }
    // The daemon cancels calls only when it stops.
    if (!absl::IsUnavailable(status) && !absl::IsCancelled(status)) return status;
    owner_.Forget(state_->channel);
    if (absl::IsUnavailable(status) && Has(status, kAboutModel))
      return status;  // The daemon's own.
    const std::string& address = owner_.address().text;
    absl::string_view cause = status.message();
    // Only the end of gRPC's message says anything.
    if (const size_t cut = cause.rfind(": "); cut != cause.npos) cause.remove_prefix(cut + 2);
    if (const std::string fault = owner_.TlsFault(); !fault.empty()) {
      return absl::UnauthenticatedError(
          absl::StrCat("the daemon at ", address, " (", cause, "): ", fault));
    }
    return absl::UnavailableError(absl::StrCat("cannot reach a daemon at ", address, " (", cause,
                                               ")", HowOneStarts(owner_.address())));
  }

  absl::Status Complete(Message& response) override {
    if (state_ && std::exchange(writable_, false)) {
      state_->stream->WritesDone(this);
      Completed();
    }
    const bool answered = Read(response);
    EMA_RETURN_IF_ERROR(Finish());
    return answered ? absl::OkStatus() : absl::InternalError("the daemon sent no answer");
  }

 private:
  absl::Status WithItsReasons(absl::Status status) const {
    const auto& fields = state_->context.GetServerTrailingMetadata();
    if (const auto field = fields.find(kReasonsField); field != fields.end()) {
      return WithReasons(std::move(status), {field->second.data(), field->second.size()});
    }
    // A daemon of the first release sends none.
    return absl::StartsWith(status.message(), "model \"") ? Because(kAboutModel, status) : status;
  }

  // Call it only after a read or the finish has completed.
  void ReadRelease() {
    if (std::exchange(has_release_, true)) return;
    const auto& fields = state_->context.GetServerInitialMetadata();
    if (const auto field = fields.find(kReleaseField); field != fields.end()) {
      NoteRelease(owner_.address().text, {field->second.data(), field->second.size()});
    }
  }

  // Waits for the operation that was just started, and says whether it succeeded.
  bool Completed() {
    bool ok = false;
    absl::Status status = Await(patience_, [&] { return state_->Poll(ok); });
    // A long transfer may never wait for a whole slice.
    if (status.ok() && patience_.check_interrupt &&
        std::chrono::duration<double>(unchecked_.Seconds()) > kWaitSlice) {
      unchecked_ = Stopwatch();
      status = patience_.check_interrupt();
    }
    if (!status.ok()) Abandon(owner_.Explain(status));
    return status.ok() && ok;
  }

  // A write to a full socket stays pending even after it is cancelled, for as long as the daemon is
  // hung. So the call is taken apart on a thread of its own.
  void Abandon(absl::Status reason) {
    abandoned_ = std::move(reason);
    state_->context.TryCancel();
    if (bool ok = false; state_->Poll(ok)) return state_.reset();
    std::thread([state = std::move(state_)]() mutable { state.reset(); }).detach();
  }

  GrpcChannel& owner_;
  const Patience patience_;
  std::unique_ptr<CallState> state_;  // Null once the call is abandoned.
  absl::Status abandoned_;
  bool writable_ = false;
  bool has_release_ = false;
  Stopwatch unchecked_;
};

absl::StatusOr<std::unique_ptr<Call>> GrpcChannel::StartMethod(const std::string& method,
                                                               Patience patience) {
  EMA_RETURN_IF_ERROR(CheckNotForked());
  return std::make_unique<GrpcCall>(*this, Current(), method, std::move(patience));
}

}  // namespace

absl::StatusOr<std::shared_ptr<Channel>> Channel::Create(const Address& address,
                                                         const Credentials& credentials) {
  // Without these gRPC aborts or hangs. The descriptors are its poller's, and a call's sockets.
  EMA_RETURN_IF_ERROR(CheckFreeDescriptors(8));
  EMA_RETURN_IF_ERROR(PrepareThreads(GrpcThreads()));
  [[maybe_unused]] static const bool started = [] {
    // Never shut down: gRPC does that on a thread that races with the process's exit.
    grpc_init();
    return pthread_atfork(nullptr, nullptr, [] { forked = true; }) == 0;
  }();
  EMA_RETURN_IF_ERROR(CheckNotForked());
  EMA_ASSIGN_OR_RETURN(Secrets secrets, LoadSecrets(address, credentials));
  CheckOwnCertificates(secrets);
  return std::shared_ptr<Channel>(new GrpcChannel(address, std::move(secrets)),
                                  [](const Channel* channel) {
                                    if (!forked) delete channel;
                                  });
}

absl::Status Channel::Unary(const std::string& rpc, const Message& request, Message& response,
                            const Patience& patience) {
  EMA_ASSIGN_OR_RETURN(const std::unique_ptr<Call> call, Start(rpc, patience));
  call->Write(request, true);
  return call->Complete(response);
}

absl::Status Channel::Ask(const std::string& rpc, const Message& request, Message& response,
                          const Patience& patience) {
  return Reconnecting([&] { return Unary(rpc, request, response, WhileAtWork(patience)); });
}

Patience Channel::WhileAtWork(Patience patience) {
  if (patience.call_id == 0) patience.call_id = RandomId();
  const double period = std::min(1.0, patience.timeout / 4);
  patience.made_progress = [this, period, id = patience.call_id, own = patience.made_progress,
                            since = Stopwatch()]() mutable {
    if (own && own()) return true;
    if (since.Seconds() < period) return false;
    v1::InquireRequest request;
    request.set_call_id(id);
    v1::InquireResponse response;
    const absl::Status asked = Unary("Inquire", request, response, {period});
    since = Stopwatch();
    // Of a daemon that does not know the call, all that can be told is that it answers.
    return asked.ok() ? response.at_work() : absl::IsUnimplemented(asked);
  };
  return patience;
}

absl::Status Channel::GiveUp(uint64_t call_id, const Patience& patience) {
  v1::InquireRequest request;
  request.set_call_id(call_id);
  request.set_give_up(true);
  v1::InquireResponse response;
  absl::Status asked;
  Patience while_at_work = patience;
  while_at_work.made_progress = [&] { return response.at_work(); };
  EMA_RETURN_IF_ERROR(Explain(Await(while_at_work, [&] {
    asked = Reconnecting([&] { return Unary("Inquire", request, response, patience); });
    if (!asked.ok() || !response.under_way()) return true;
    std::this_thread::sleep_for(kWaitSlice);
    return false;
  })));
  return absl::IsUnimplemented(asked) ? absl::OkStatus() : asked;
}

absl::Status Channel::Explain(const absl::Status& waited) const {
  if (!absl::IsDeadlineExceeded(waited)) return waited;
  return Reworded(waited, absl::StatusCode::kUnavailable,
                  absl::StrCat("the daemon at ", address().text, " made ", waited.message()));
}

absl::Status CheckNotForked() {
  if (!forked) return absl::OkStatus();
  return absl::InternalError(
      "this process was forked from one that uses ema-sidecar, and gRPC does not survive a fork; "
      "start it with multiprocessing's \"spawn\" method instead");
}

}  // namespace ema
