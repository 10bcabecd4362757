#include "client/cli/output.h"

#include <iostream>
#include <utility>

#include "absl/strings/str_split.h"
#include "common/base/text.h"

namespace ema::cli {

void Print(const Options& options, const Json& json, const std::string& text) {
  if (options.json) {
    std::cout << json.dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) << '\n';
    return;
  }
  const char* separator = "";
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    std::cout << std::exchange(separator, "\n") << Printable(line);
  }
}

void PrintError(const absl::Status& error) {
  std::cerr << "emactl: " << Printable(error.message()) << '\n';
}

void Warn(const std::vector<std::string>& warnings) {
  for (const std::string& warning : warnings) {
    std::cerr << "emactl: warning: " << Printable(warning) << '\n';
  }
}

void WarnOfDisks(const Client& client) {
  if (const auto warnings = client.DiskWarnings(); warnings.ok()) Warn(*warnings);
}

}  // namespace ema::cli
