#ifndef EMA_CLIENT_CPP_CONNECTION_WARNING_H_
#define EMA_CLIENT_CPP_CONNECTION_WARNING_H_

#include <string>

namespace ema {

// For what no caller is there to hear: a line on stderr. All are thread-safe.
void PrintWarning(const std::string& text);
// Whether this process has yet to ask about `topic`.
bool IsFirstTime(const std::string& topic);
// Unless this process has printed the same before.
void PrintWarningOnce(const std::string& text);

}  // namespace ema

#endif  // EMA_CLIENT_CPP_CONNECTION_WARNING_H_
