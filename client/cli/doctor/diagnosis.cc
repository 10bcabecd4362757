#include "client/cli/doctor/diagnosis.h"

#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <memory>
#include <set>
#include <utility>

#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "client/cli/doctor/probe_run.h"
#include "client/cpp/connection/releases.h"
#include "client/cpp/launch/private_daemon.h"
#include "client/cpp/session/transports.h"
#include "common/base/reason.h"
#include "common/base/release.h"
#include "common/base/status.h"
#include "common/cuda/gpu.h"
#include "common/protocol/fd_socket.h"

namespace ema {
namespace {

using absl::StrCat;
using enum Finding::Result;

constexpr const char* kAveraged = "a step was pushed, and its average came back right";
constexpr const char* kGpuFix =
    "to use a GPU: install NVIDIA's driver, give the container a GPU, and check "
    "$CUDA_VISIBLE_DEVICES";

// An error says what is wrong and then, mostly, what to do. `fix` is for one that does not.
Finding FromError(std::string check, Finding::Result result, absl::string_view message,
                  const std::string& fix) {
  absl::ConsumePrefix(&message, StrCat(check, " does not work: "));
  const std::pair<std::string, std::string> parts =
      absl::StrSplit(message, absl::MaxSplits("; ", 1));
  return {std::move(check), result, parts.first, parts.second.empty() ? fix : parts.second};
}

std::string FixForSilence(const Address& address, const absl::Status& health) {
  if (absl::IsUnauthenticated(health)) return "set or unset $EMA_SIDECAR_TLS_CA to suit the daemon";
  if (IsTimeout(health)) {
    return "see whether its process is stopped or swapping, or a firewall is in the way";
  }
  if (Has(health, kNotServing)) {
    return "wait until it has restored its checkpoints";
  }
  const std::string start = "emad --listen " + address.text;
  if (!address.is_local()) return "check the host and the port, or start it there: " + start;
  if (access(address.path.c_str(), W_OK) == 0) return "its daemon has died; start one: " + start;
  if (errno == EACCES) return "run as the daemon's user, or in the group of its --group";
  return "start it: " + start + "; in a container, mount the socket's folder";
}

class Diagnosis {
 public:
  Diagnosis(ClientOptions client, std::vector<std::string> devices)
      : client_(std::move(client)), devices_(std::move(devices)) {}

  std::vector<Finding> Run() && {
    const bool is_there = FindDaemon() && CheckAccess();
    if (!is_there) CheckSharedMemoryAlone();
    const bool can_train = is_there && CheckTransports();
    CheckGpus(can_train);
    return std::move(findings_);
  }

 private:
  void Add(Finding finding) { findings_.push_back(std::move(finding)); }

  bool Fail(const char* check, const absl::Status& status, const std::string& fix) {
    Add(FromError(check, kFailed, status.message(), fix));
    return false;
  }

  Patience patience() const { return {client_.timeout, client_.check_interrupt}; }

  bool FindDaemon() {
    absl::StatusOr<Address> address = ResolveAddress(client_.address);
    if (!address.ok()) return Fail("daemon", address.status(), "check $EMA_SIDECAR_ADDRESS");
    if (address->is_default && !IsListening(address->path)) {
      // Beside the usual socket's folder, and no longer than it, so that the socket's path fits.
      auto trial = PrivateDaemon::Start(
          {client_.daemon_program,
           std::filesystem::path(address->path).parent_path().parent_path(),
           {"--idle-exit", "1m", "--detach=false", "--no-checkpoints", "--metrics-listen", ""},
           /*is_trial=*/true},
          patience());
      if (!trial.ok()) {
        Add({"daemon", kFailed,
             StrCat("none is at ", address->text, ", and none starts: ", trial.status().message()),
             "run emad by hand, and mend what it says"});
        return false;
      }
      trial_ = *std::move(trial);
      Add({"daemon", kOk,
           StrCat("none is at ", address->text, "; a tracker will start one, as this check has")});
      address = trial_->channel().address();
    }
    client_.address = address->text;
    auto channel = Channel::Create(*address, client_.credentials);
    if (!channel.ok()) return Fail("access", channel.status(), "check the token and TLS settings");
    channel_ = *std::move(channel);
    if (const absl::Status health = channel_->CheckHealth(patience()); !health.ok()) {
      return Fail("daemon", health, FixForSilence(*address, health));
    }
    if (!trial_) Add({"daemon", kOk, "it is serving at " + address->text});
    CheckRelease();
    return true;
  }

  void CheckRelease() {
    if (ReleaseAt(client_.address) == Release()) {
      return Add({"release", kOk, StrCat(Release(), " on both sides")});
    }
    const std::string mismatch = ReleaseMismatch(client_.address);
    Add(FromError("release", kNo, mismatch.empty() ? "the daemon names none" : mismatch,
                  "check that it is emad, and that no proxy drops metadata"));
  }

  bool CheckAccess() {
    const absl::StatusOr<Client> client = Client::Create(client_);
    const absl::StatusOr<std::vector<ModelStats>> models =
        client.ok() ? client->Stats() : client.status();
    if (!models.ok())
      return Fail("access", models.status(), "use a token that the daemon was given");
    Add({"access", kOk, "the daemon lets this client read"});
    for (const ModelStats& model : *models) {
      if (model.checkpoint_error.empty()) continue;
      Add({"checkpoints", kFailed,
           StrCat("model ", Quoted(model.name), ": ", model.checkpoint_error),
           "make the state folder writable, with room to spare; the daemon tries again by itself"});
      break;
    }
    return true;
  }

  void CheckSharedMemoryAlone() {
    const absl::Status made = SharedRegion::Create("ema-probe", sizeof(uint64_t), true).status();
    Add(made.ok() ? Finding{"transport shm", kUntried,
                            "this process can make shared memory, but has no daemon to read it"}
                  : FromError("transport shm", kNo, made.message(), "allow memfd_create"));
  }

  // Whether a trainer can work at all.
  bool CheckTransports() {
    const absl::Status stream = ProbeRun(client_, Transport::kStream, "cpu").status();
    if (Has(stream, kReadOnly)) {
      Add(FromError("training", kNo, stream.message(),
                    "nothing, for an evaluator; a trainer needs the full token"));
      return false;
    }
    if (!stream.ok()) return Fail("transport stream", stream, "see the daemon's log");
    Add({"transport stream", kOk, kAveraged});
    for (const auto& [check, transport] : {std::pair("transport delta", Transport::kDelta),
                                           std::pair("transport shm", Transport::kShm)}) {
      const absl::Status status = ProbeRun(client_, transport, "cpu").status();
      Add(status.ok() ? Finding{check, kOk, kAveraged}
                      : FromError(check, kNo, status.message(), "see the daemon's log"));
    }
    Add({"device cpu", kOk, kAveraged});
    return true;
  }

  void CheckGpus(bool can_train) {
    const absl::StatusOr<cuda::GpuId> first = cuda::FindGpu("cuda");
    std::vector<cuda::GpuId> gpus;
    for (auto gpu = first; gpu.ok(); gpu = cuda::FindGpu(StrCat("cuda:", gpus.size()))) {
      gpus.push_back(*gpu);
    }
    const size_t before = findings_.size();
    if (can_train) {
      if (trial_ && devices_.empty() && first.ok()) devices_ = {first->name()};
      if (devices_.empty()) CheckDaemonsOwnDevice(first);
      for (const std::string& device : devices_) CheckDevice(device);
    }
    if (!first.ok() && findings_.size() == before) {
      Add({"device cuda", kNo, std::string(first.status().message()), kGpuFix});
      Add({"transport cuda-ipc", kNo, "this process has no GPU"});
    }
    for (const cuda::GpuId& gpu : gpus) {
      if (tried_.contains(gpu.ordinal)) continue;
      Add({"device " + gpu.name(), kUntried, "this process sees it, as " + gpu.uuid,
           can_train ? StrCat("to try it and cuda-ipc, pass --device ", gpu.name(),
                              "; the daemon then keeps a CUDA context there")
                     : ""});
    }
  }

  void CheckDaemonsOwnDevice(const absl::StatusOr<cuda::GpuId>& weights) {
    const absl::StatusOr<ModelStats> run = ProbeRun(client_, Transport::kStream, "");
    if (!run.ok()) {
      Fail("default device", run.status(), "see the daemon's log");
    } else if (run->device != "cpu") {
      Add({"default device", kOk, StrCat("the daemon's ", run->device, ": ", kAveraged)});
      CheckCudaIpc(weights, "");
    }
  }

  void CheckDevice(const std::string& device) {
    if (device == "cpu") return;
    const absl::StatusOr<cuda::GpuId> gpu = cuda::FindGpu(device);
    if (gpu.ok()) tried_.insert(gpu->ordinal);
    // A GPU that this process lacks may still be the daemon's.
    const absl::Status status =
        ProbeRun(client_, Transport::kStream, gpu.ok() ? gpu->uuid : device).status();
    if (!status.ok()) {
      // What the check's own small model needs is of no use to the reader.
      const absl::string_view message = status.message();
      return Add(
          FromError("device " + device, trial_ && gpu.ok() ? kNo : kFailed,
                    message.substr(0, message.find("; the shadow needs")),
                    absl::IsResourceExhausted(status) ? "free memory on that GPU" : kGpuFix));
    }
    Add({"device " + device, kOk, kAveraged});
    CheckCudaIpc(gpu, gpu.ok() ? gpu->uuid : device);
  }

  void CheckCudaIpc(const absl::StatusOr<cuda::GpuId>& weights, const std::string& shadow_device) {
    constexpr const char* kCheck = "transport cuda-ipc";
    if (!weights.ok()) return Add({kCheck, kNo, std::string(weights.status().message()), kGpuFix});
    const absl::Status status =
        Transports::Probe(*channel_, Transport::kCudaIpc, shadow_device, {weights->ordinal},
                          patience(), [](Notice::Kind /*kind*/, const std::string& /*text*/) {})
            .status();
    Add(status.ok()
            ? Finding{kCheck, kOk, "the daemon read back what was written to " + weights->name()}
            : FromError(kCheck, kNo, status.message(), "see the daemon's log"));
  }

  ClientOptions client_;
  std::vector<std::string> devices_;
  std::unique_ptr<PrivateDaemon> trial_;
  std::shared_ptr<Channel> channel_;
  std::set<int> tried_;
  std::vector<Finding> findings_;
};

}  // namespace

std::vector<Finding> Diagnose(const ClientOptions& client,
                              const std::vector<std::string>& devices) {
  return Diagnosis(client, devices).Run();
}

}  // namespace ema
