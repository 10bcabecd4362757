// What calls can ask of the process that serves them.

#ifndef EMA_SERVER_RPC_CONNECTIONS_DAEMON_HOOKS_H_
#define EMA_SERVER_RPC_CONNECTIONS_DAEMON_HOOKS_H_

#include <functional>
#include <map>
#include <string>
#include <vector>

namespace ema {

// Any thread may call them. The first two are as in ema.v1.DescribeResponse.
struct DaemonHooks {
  using Variables = std::map<std::string, std::string>;

  std::vector<std::string> variables;
  std::function<Variables(const Variables& given, const std::string& working_folder)> ignored;
  // Begins the stop, and returns at once.
  std::function<void()> stop;
};

}  // namespace ema

#endif  // EMA_SERVER_RPC_CONNECTIONS_DAEMON_HOOKS_H_
