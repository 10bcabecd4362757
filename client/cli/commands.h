// What emactl's commands do, once their flags are parsed. Each prints its result.

#ifndef EMA_CLIENT_CLI_COMMANDS_H_
#define EMA_CLIENT_CLI_COMMANDS_H_

#include <string>
#include <vector>

#include "client/cli/display/top.h"
#include "ema/client.h"

namespace ema::cli {

struct Options {
  ClientOptions client;
  bool json = false;
  std::string name;
  std::string output;
  std::string dtype;
  SnapshotOptions snapshot;
  std::string input;
  std::string schedule;
  ImportOptions import;
  bool checkpoints = false;
  TopOptions top;
  std::vector<std::string> devices;
};

using Command = absl::Status (*)(const Client&, const Options&);

absl::Status Health(const Client& client, const Options& options);
absl::Status List(const Client& client, const Options& options);
absl::Status Stats(const Client& client, const Options& options);
absl::Status Pull(const Client& client, const Options& options);
absl::Status Import(const Client& client, const Options& options);
absl::Status Checkpoint(const Client& client, const Options& options);
absl::Status Delete(const Client& client, const Options& options);

}  // namespace ema::cli

#endif  // EMA_CLIENT_CLI_COMMANDS_H_
