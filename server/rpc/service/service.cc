// The daemon's only file that sees gRPC's server.

#include "server/rpc/service/service.h"

#include <grpc/grpc_security_constants.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/support/server_interceptor.h>

#include <atomic>
#include <chrono>
#include <future>
#include <latch>
#include <set>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "common/base/reason.h"
#include "common/base/release.h"
#include "common/base/text.h"
#include "common/os/process_limits.h"
#include "common/protocol/wire/grpc_status.h"
#include "ema/v1/service.grpc.pb.h"
#include "server/log/log.h"
#include "server/rpc/handlers/handlers.h"
#include "server/rpc/service/watched_calls.h"

namespace ema {
namespace {

using Context = grpc::ServerContext;

// A shared-memory push names every tensor in its one header, at some 20 bytes each.
constexpr int kMaxRequestBytes = 64 << 20;
// Pushes under way finish in any case. This is only how long idle streams get to notice.
constexpr std::chrono::milliseconds kStopGrace(200);
constexpr std::chrono::milliseconds kStopPoll(5);
// Over TCP, a trainer whose machine has vanished is noticed within the sum of these.
constexpr int kKeepaliveMilliseconds = 60'000;
constexpr int kKeepaliveTimeoutMilliseconds = 240'000;
// A client chooses the text of its release, and must not fill the memory or the log with it.
constexpr size_t kMostReleases = 64;
constexpr size_t kMaxReleaseBytes = 64;

// Empty if the client has not sent it.
absl::string_view FieldOf(const Context& context, const char* name) {
  const auto field = context.client_metadata().find(name);
  if (field == context.client_metadata().end()) return "";
  return {field->second.data(), field->second.size()};
}

// Returns the right that the caller has.
absl::StatusOr<Right> Authorize(const Access& access, const Context& context, const char* rpc,
                                Right needed) {
  // gRPC has verified any certificate that came.
  if (access.needs_certificate() &&
      context.auth_context()->FindPropertyValues(GRPC_X509_PEM_CERT_PROPERTY_NAME).empty()) {
    return absl::UnauthenticatedError(
        "the daemon needs a client certificate; set $EMA_SIDECAR_TLS_CERT and "
        "$EMA_SIDECAR_TLS_KEY");
  }
  const absl::string_view token = absl::StripPrefix(FieldOf(context, kTokenField), kTokenPrefix);
  EMA_ASSIGN_OR_RETURN(const Right right, access.RightOf(token));
  EMA_RETURN_IF_ERROR(CheckRight(right, needed, rpc));
  return right;
}

std::shared_ptr<grpc::ServerCredentials> CredentialsFor(const Access& access) {
  if (!access.uses_tls()) return grpc::InsecureServerCredentials();
  // A client with no certificate gets as far as Authorize, which can tell it what is wrong.
  grpc::SslServerCredentialsOptions options(access.needs_certificate()
                                                ? GRPC_SSL_REQUEST_CLIENT_CERTIFICATE_AND_VERIFY
                                                : GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE);
  options.pem_root_certs = access.client_ca();
  options.pem_key_cert_pairs.push_back({access.identity().key, access.identity().certificates});
  return grpc::SslServerCredentials(options);
}

auto ReaderOf(auto* stream) {
  return [stream](auto& message) { return stream->Read(&message); };
}

auto WriterOf(auto* stream) {
  return [stream](const auto& message) { return stream->Write(message); };
}

// gRPC's health service starts as SERVING, and can be changed only once the server runs. This keeps
// calls waiting for that instant, and intercepts none. It sees every call, health checks and
// unknown methods too, so it is also what names the daemon's release.
class StartLine final : public grpc::experimental::ServerInterceptorFactoryInterface {
 public:
  static void AddTo(grpc::ServerBuilder& builder, std::latch& open) {
    std::vector<std::unique_ptr<ServerInterceptorFactoryInterface>> factories;
    factories.push_back(std::make_unique<StartLine>(open));
    builder.experimental().SetInterceptorCreators(std::move(factories));
  }

  explicit StartLine(std::latch& open) : open_(open) {}

  grpc::experimental::Interceptor* CreateServerInterceptor(
      grpc::experimental::ServerRpcInfo* call) override {
    open_.wait();
    call->server_context()->AddInitialMetadata(kReleaseField, Release());
    return nullptr;
  }

 private:
  std::latch& open_;
};

// Reflection would take no notice of Authorize, and each of its streams takes a thread. Its library
// adds it to every server.
class NoReflection final : public grpc::ServerBuilderOption {
 public:
  void UpdateArguments(grpc::ChannelArguments* /*arguments*/) override {}
  void UpdatePlugins(std::vector<std::unique_ptr<grpc::ServerBuilderPlugin>>* plugins) override {
    std::erase_if(*plugins,
                  [](const auto& one) { return one->name() == "proto_server_reflection"; });
  }
};

class Server final : public GrpcServer, public v1::EmaService::Service {
 public:
  Server(Registry& registry, Connections& connections, Checkpointer& checkpointer,
         DaemonHooks hooks)
      : registry_(registry),
        connections_(connections),
        checkpointer_(checkpointer),
        hooks_(std::move(hooks)) {}

  void Stop() override {
    refusal_ = "it is stopping";
    server_->GetHealthCheckService()->Shutdown();
    // gRPC waits up to 20 s for an idle client to answer its goodbye, which is longer than a
    // container has for its last checkpoint. So it is left to that.
    std::packaged_task<void()> shut_down(
        [this] { server_->Shutdown(std::chrono::system_clock::now() + kStopGrace); });
    const std::future<void> done = shut_down.get_future();
    std::thread(std::move(shut_down)).detach();
    done.wait_for(2 * kStopGrace);
    while (!CallsIfQuiet()) std::this_thread::sleep_for(kStopPoll);
  }

  absl::Status Listen(const Address& address, const Access& access) {
    grpc::EnableDefaultHealthCheckService(true);
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::ServerBuilder builder;
    if (access.needs_token() || access.needs_certificate()) {
      builder.SetOption(std::make_unique<NoReflection>());
    }
    // With SO_REUSEPORT, a second daemon would silently get half of the clients.
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    if (!address.is_local()) {
      builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepaliveMilliseconds);
      builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kKeepaliveTimeoutMilliseconds);
    }
    builder.SetMaxReceiveMessageSize(kMaxRequestBytes);
    int port = 0;
    builder.AddListeningPort(address.grpc_target(), CredentialsFor(access), &port);
    builder.RegisterService(this);
    StartLine::AddTo(builder, health_is_set_);
    server_ = builder.BuildAndStart();
    if (!server_) {
      return absl::AlreadyExistsError(absl::StrCat(
          "cannot listen on ", address.text, ": it is in use, or is not this machine's address"));
    }
    server_->GetHealthCheckService()->SetServingStatus(v1::EmaService::service_full_name(), false);
    server_->GetHealthCheckService()->SetServingStatus(false);
    health_is_set_.count_down();
    address_ = address.is_local() ? address.text : absl::StrCat(address.host, ":", port);
    return absl::OkStatus();
  }

  void BeginServing() override {
    refusal_ = nullptr;
    server_->GetHealthCheckService()->SetServingStatus(true);
  }

  std::string address() const override { return address_; }

  std::optional<uint64_t> CallsIfQuiet() const override {
    const uint64_t ended = ended_;
    return ended == begun_ ? std::optional(ended) : std::nullopt;
  }

  grpc::Status Attach(
      Context* context,
      grpc::ServerReaderWriter<v1::AttachResponse, v1::AttachRequest>* stream) override {
    return Serve(context, "Attach", HandleAttach, ReaderOf(stream), WriterOf(stream),
                 [context] { context->TryCancel(); });
  }

  grpc::Status Register(Context* context, grpc::ServerReader<v1::RegisterRequest>* in,
                        v1::RegisterResponse* out) override {
    return Serve(context, "Register", HandleRegister, ReaderOf(in), *out);
  }

  grpc::Status Push(Context* context, grpc::ServerReader<v1::PushRequest>* in,
                    v1::PushResponse* out) override {
    return Serve(context, "Push", HandlePush, ReaderOf(in), *out);
  }

  grpc::Status Finish(Context* context, const v1::FinishRequest* in,
                      v1::FinishResponse* out) override {
    return Serve(context, "Finish", HandleFinish, *in, *out);
  }

  grpc::Status Snapshot(Context* context, const v1::SnapshotRequest* in,
                        grpc::ServerWriter<v1::SnapshotResponse>* out) override {
    return Serve(context, "Snapshot", HandleSnapshot, *in, WriterOf(out));
  }

  grpc::Status Reserve(
      Context* context,
      grpc::ServerReaderWriter<v1::ReserveResponse, v1::ReserveRequest>* stream) override {
    return Serve(context, "Reserve", HandleReserve, ReaderOf(stream), WriterOf(stream));
  }

  grpc::Status Synthesize(
      Context* context,
      grpc::ServerReaderWriter<v1::SynthesizeResponse, v1::SynthesizeRequest>* stream) override {
    return Serve(context, "Synthesize", HandleSynthesize, ReaderOf(stream), WriterOf(stream));
  }

  grpc::Status Watch(Context* context, const v1::WatchRequest* in,
                     grpc::ServerWriter<v1::WatchResponse>* out) override {
    return Serve(context, "Watch", HandleWatch, *in, WriterOf(out));
  }

  grpc::Status Stats(Context* context, const v1::StatsRequest* in,
                     v1::StatsResponse* out) override {
    return Serve(context, "Stats", HandleStats, *in, *out);
  }

  grpc::Status Delete(Context* context, const v1::DeleteRequest* in,
                      v1::DeleteResponse* out) override {
    return Serve(context, "Delete", HandleDelete, *in, *out);
  }

  grpc::Status Checkpoint(Context* context, const v1::CheckpointRequest* in,
                          v1::CheckpointResponse* out) override {
    return Serve(context, "Checkpoint", HandleCheckpoint, *in, *out);
  }

  grpc::Status List(Context* context, const v1::ListRequest* /*in*/,
                    v1::ListResponse* out) override {
    return Serve(context, "List", HandleList, *out);
  }

  grpc::Status ListStored(Context* context, const v1::ListStoredRequest* in,
                          v1::ListStoredResponse* out) override {
    return Serve(context, "ListStored", HandleListStored, *in, *out);
  }

  grpc::Status Prune(Context* context, const v1::PruneRequest* in,
                     v1::PruneResponse* /*out*/) override {
    return Serve(context, "Prune", HandlePrune, *in);
  }

  grpc::Status Describe(Context* context, const v1::DescribeRequest* in,
                        v1::DescribeResponse* out) override {
    return Serve(context, "Describe", HandleDescribe, hooks_, *in, *out);
  }

  grpc::Status Stop(Context* context, const v1::StopRequest* in,
                    v1::StopResponse* /*out*/) override {
    return Serve(context, "Stop", HandleStop, hooks_, *in);
  }

  grpc::Status Inquire(Context* context, const v1::InquireRequest* request,
                       v1::InquireResponse* response) override {
    // A reader may ask about a reader's call, and may end none.
    const Right needed = request->give_up() ? Right::kFull : watched_.RightOf(request->call_id());
    return Call(context, "Inquire", needed, [&](CallContext& /*call*/) {
      if (request->give_up()) watched_.GiveUp(request->call_id());
      const auto [under_way, at_work] = watched_.Inquire(request->call_id());
      response->set_under_way(under_way);
      response->set_at_work(at_work);
      return absl::OkStatus();
    });
  }

 private:
  grpc::Status Serve(Context* context, const char* rpc, auto handler, auto&&... arguments) {
    return Call(context, rpc, RightFor(rpc),
                [&](CallContext& call) { return handler(call, arguments...); });
  }

  // Logs each release of a client that is not the daemon's, once. Generated stubs name none.
  void NoteRelease(absl::string_view release) {
    if (release.empty() || release == Release()) return;
    release = release.substr(0, kMaxReleaseBytes);
    const MutexLock lock(mutex_);
    if (logged_releases_.size() == kMostReleases || !logged_releases_.emplace(release).second)
      return;
    Log(LogLevel::kWarning, "release_mismatch", {{"client", release}, {"daemon", Release()}});
  }

  // Checks the caller's right, counts the call, and names the model in its error and logs that.
  grpc::Status Call(Context* context, const char* rpc, Right needed,
                    absl::FunctionRef<absl::Status(CallContext&)> handler) {
    ++begun_;
    const absl::Cleanup count = [this] { ++ended_; };
    if (const char* refusal = refusal_) return {grpc::StatusCode::UNAVAILABLE, refusal};
    uint64_t id = 0;
    if (!absl::SimpleAtoi(FieldOf(*context, kCallField), &id)) id = 0;
    const absl::string_view name = rpc;
    watched_.Begin(id, needed);
    const absl::Cleanup unwatch = [&] { watched_.End(id); };
    const auto cancelled = [&] { return context->IsCancelled() || watched_.IsGivenUp(id); };
    CallContext call{registry_, connections_, checkpointer_, cancelled};
    const absl::StatusOr<Right> right = Authorize(connections_.access(), *context, rpc, needed);
    call.right = right.value_or(Right::kNone);
    absl::Status status = right.status();
    if (status.ok()) NoteRelease(FieldOf(*context, kReleaseField));
    if (status.ok() && checkpointer_.read_only() && needed > Right::kRead && name != "Stop") {
      status = Because(
          kReadOnly,
          absl::PermissionDeniedError(absl::StrCat(
              rpc, " is refused, since this daemon only reads its state folder (--read-only)")));
    }
    if (status.ok()) status = CatchBadAlloc([&] { return handler(call); });
    if (status.ok()) return grpc::Status::OK;
    if (!call.model.empty()) status = AboutModel(status, call.model);
    // Readers come early and leave without a word all the time.
    const bool routine = absl::IsNotFound(status) || absl::IsCancelled(status) ||
                         (absl::IsOutOfRange(status) && name == "Reserve");
    Log(routine ? LogLevel::kDebug : LogLevel::kWarning, "refused",
        {{"rpc", rpc},
         {"code", absl::StatusCodeToString(status.code())},
         {"error", status.message()}});
    context->AddTrailingMetadata(kReasonsField, ReasonsText(status));
    return ToGrpc({status.code(), Printable(status.message())});
  }

  Registry& registry_;
  Connections& connections_;
  Checkpointer& checkpointer_;
  const DaemonHooks hooks_;
  WatchedCalls watched_;
  std::atomic<const char*> refusal_ = "it is starting";
  std::atomic<uint64_t> begun_ = 0;
  std::atomic<uint64_t> ended_ = 0;
  Mutex mutex_;
  std::set<std::string> logged_releases_ ABSL_GUARDED_BY(mutex_);
  std::latch health_is_set_{1};
  std::unique_ptr<grpc::Server> server_;
  std::string address_;
};

}  // namespace

absl::StatusOr<GrpcServer::Running> GrpcServer::Start(const Address& address, Registry& registry,
                                                      Connections& connections,
                                                      Checkpointer& checkpointer,
                                                      DaemonHooks hooks) {
  auto server = std::make_unique<Server>(registry, connections, checkpointer, std::move(hooks));
  EMA_RETURN_IF_ERROR(server->Listen(address, connections.access()));
  // Where the leak checker finds it.
  [[maybe_unused]] static const GrpcServer* volatile kept = server.get();
  return Running(server.release());
}

}  // namespace ema
