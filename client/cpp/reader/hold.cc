// Client::Hold: a connection that does nothing but stay open.

#include <utility>

#include "client/cpp/connection/local_link.h"
#include "client/cpp/launch/autostart.h"
#include "common/base/status.h"
#include "ema/client.h"
#include "ema/v1/service.pb.h"

namespace ema {
namespace {

class OpenHold final : public ModelHold {
 public:
  explicit OpenHold(std::shared_ptr<Channel> channel) : channel_(std::move(channel)) {}

  ~OpenHold() override {
    if (CheckNotForked().ok()) return;
    // The sockets are the parent's.
    [[maybe_unused]] const LocalLink* leaked_link = link_.release();
    [[maybe_unused]] const Call* leaked_call = attachment_.release();
  }

  absl::Status Begin(const std::string& name, const Patience& patience) {
    EMA_RETURN_IF_ERROR(AwaitDaemon(*channel_, patience));
    // A forked child would keep gRPC's socket open after this process had died, but not a link.
    absl::StatusOr<std::unique_ptr<LocalLink>> link = LocalLink::Connect(*channel_, patience);
    if (absl::IsNotFound(link.status())) return Attach(name, patience);
    EMA_ASSIGN_OR_RETURN(link_, std::move(link));
    return link_->Hold(name, patience);
  }

 private:
  absl::Status Attach(const std::string& name, const Patience& patience) {
    EMA_ASSIGN_OR_RETURN(attachment_, channel_->Start("Attach", patience));
    v1::AttachRequest request;
    request.set_hold(name);
    attachment_->Write(request, false);
    for (v1::AttachResponse response; attachment_->Read(response);) {
      if (response.held() == name) return absl::OkStatus();
    }
    EMA_RETURN_IF_ERROR(attachment_->Finish());
    return absl::UnavailableError("the daemon ended the connection");
  }

  const std::shared_ptr<Channel> channel_;
  std::unique_ptr<LocalLink> link_;
  std::unique_ptr<Call> attachment_;  // Stands in for the link where there is no fd socket.
};

}  // namespace

absl::StatusOr<std::unique_ptr<ModelHold>> Client::Hold(const std::string& name) const {
  EMA_RETURN_IF_ERROR(ValidateName("model", name));
  EMA_RETURN_IF_ERROR(CheckOneDaemon("a hold"));
  auto hold = std::make_unique<OpenHold>(daemons_[0]);
  EMA_RETURN_IF_ERROR(hold->Begin(name, {options_.timeout, options_.check_interrupt}));
  return hold;
}

}  // namespace ema
