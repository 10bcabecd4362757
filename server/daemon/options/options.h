// emad's options, from its flags, its environment and its configuration file.

#ifndef EMA_SERVER_DAEMON_OPTIONS_OPTIONS_H_
#define EMA_SERVER_DAEMON_OPTIONS_OPTIONS_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "server/core/run/limits.h"
#include "server/log/log.h"
#include "server/rpc/connections/access.h"
#include "server/storage/checkpoint/checkpointer.h"

namespace ema {

struct Options {
  std::string listen;
  std::string state_dir;
  CheckpointOptions checkpoints;
  bool no_checkpoints = false;
  AccessOptions access;
  std::string group;
  Limits limits;
  int64_t max_memory = 0;
  std::string device = "cpu";
  int threads = 1;
  LogLevel log_level = LogLevel::kInfo;
  LogFormat log_format = LogFormat::kText;
  std::string metrics_listen;
  double idle_exit_seconds = 0;
  bool detach = false;
  bool only_check = false;  // --print-config, which ParseOptions has printed.

  // The flags, variables and lines that the rest came from, for a value that fails only in use.
  std::string origins;
  std::string config_file;  // Absolute, or empty.
  std::vector<std::string> unknown_variables;
  std::vector<std::string> warnings;  // About values that are valid, and likely not meant.
};

// Returns the exit status if there is nothing more to do, as after --help or a mistake.
std::optional<int> ParseOptions(int argc, char** argv, Options& options);

// These two are as in ema.v1.DescribeResponse, for a daemon that runs with `in_force`.
std::vector<std::string> ClientVariables();
std::map<std::string, std::string> IgnoredVariables(Options in_force,
                                                    const std::map<std::string, std::string>& given,
                                                    const std::string& working_folder);

}  // namespace ema

#endif  // EMA_SERVER_DAEMON_OPTIONS_OPTIONS_H_
