#include "client/cli/doctor/doctor.h"

#include <array>
#include <iostream>
#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/str_join.h"
#include "client/cli/display/table.h"
#include "client/cli/display/terminal.h"
#include "client/cli/doctor/diagnosis.h"
#include "common/base/status.h"

namespace ema {
namespace {

using Json = nlohmann::ordered_json;

const char* NameOf(Finding::Result result) {
  return std::array{"ok", "untried", "no", "failed"}[static_cast<size_t>(result)];
}

std::string TextOf(const std::vector<Finding>& findings) {
  std::vector<std::vector<std::string>> rows;
  for (const auto& [check, result, detail, fix] : findings) {
    rows.push_back({check, NameOf(result), detail});
    if (!fix.empty()) rows.push_back({"", "", "fix: " + fix});
  }
  return Columns(rows);
}

}  // namespace

absl::Status Doctor(ClientOptions client, const std::vector<std::string>& devices, bool json) {
  CatchStopSignals();  // So that a daemon which was started for the trial is cleared away.
  client.check_interrupt = CheckStop;
  client.autostart = false;
  std::vector<std::string> addresses = std::exchange(client.more_addresses, {});
  addresses.insert(addresses.begin(), client.address);
  Json all = Json::array();
  std::vector<std::string> failed;
  for (const std::string& address : addresses) {
    client.address = address;
    const std::vector<Finding> findings = Diagnose(client, devices);
    EMA_RETURN_IF_ERROR(CheckStop());
    if (!json) std::cout << (all.empty() ? "" : "\n") << TextOf(findings) << std::flush;
    for (const auto& [check, result, detail, fix] : findings) {
      all.push_back(
          {{"check", check}, {"result", NameOf(result)}, {"detail", detail}, {"fix", fix}});
      if (addresses.size() > 1) all.back()["address"] = address;
      if (result == Finding::Result::kFailed) failed.push_back(check);
    }
  }
  if (json) {
    std::cout << all.dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) << '\n';
  }
  if (failed.empty()) return absl::OkStatus();
  return absl::FailedPreconditionError("failed: " + absl::StrJoin(failed, ", "));
}

}  // namespace ema
