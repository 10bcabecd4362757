// How a command prints its result.

#ifndef EMA_CLIENT_CLI_OUTPUT_H_
#define EMA_CLIENT_CLI_OUTPUT_H_

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "client/cli/commands.h"

namespace ema::cli {

using Json = nlohmann::ordered_json;

// The one or the other, as --json says.
void Print(const Options& options, const Json& json, const std::string& text);

void PrintError(const absl::Status& error);
void Warn(const std::vector<std::string>& warnings);
// A daemon that cannot say is passed over.
void WarnOfDisks(const Client& client);

}  // namespace ema::cli

#endif  // EMA_CLIENT_CLI_OUTPUT_H_
