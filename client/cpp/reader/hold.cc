// Client::Hold: a connection that does nothing but stay open.

#include <utility>

#include "client/cpp/connection/local_link.h"
#include "client/cpp/launch/autostart.h"
#include "common/base/status.h"
#include "ema/client.h"
#include "ema/v1/service.pb.h"

namespace ema {
namespace {

struct OpenHold final : ModelHold {
  std::shared_ptr<Channel> channel;
  ParentsPtr<LocalLink> link;
  ParentsPtr<Call> attachment;  // Stands in for the link where there is no fd socket.
};

}  // namespace

absl::StatusOr<std::unique_ptr<ModelHold>> Client::Hold(const std::string& name) const {
  EMA_RETURN_IF_ERROR(ValidateName("model", name));
  EMA_RETURN_IF_ERROR(CheckOneDaemon("a hold"));
  EMA_RETURN_IF_ERROR(Reach());
  const Patience patience = PatienceOf(options_);
  auto hold = std::make_unique<OpenHold>();
  hold->channel = daemons_[0];
  EMA_RETURN_IF_ERROR(AwaitDaemon(*hold->channel, patience));
  // A forked child would keep gRPC's socket open after this process had died, but not a link.
  absl::StatusOr<std::unique_ptr<LocalLink>> link = LocalLink::Connect(*hold->channel, patience);
  if (!absl::IsNotFound(link.status())) {
    EMA_ASSIGN_OR_RETURN(hold->link, std::move(link));
    EMA_RETURN_IF_ERROR(hold->link->Hold(name, patience));
    return hold;
  }
  EMA_ASSIGN_OR_RETURN(hold->attachment, hold->channel->Start("Attach", patience));
  v1::AttachRequest request;
  request.set_hold(name);
  hold->attachment->Write(request, false);
  for (v1::AttachResponse response; response.held() != name;) {
    EMA_RETURN_IF_ERROR(hold->attachment->Expect(response, "connection"));
  }
  return hold;
}

}  // namespace ema
