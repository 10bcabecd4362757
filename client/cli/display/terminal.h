// What emactl needs of a terminal.

#ifndef EMA_CLIENT_CLI_DISPLAY_TERMINAL_H_
#define EMA_CLIENT_CLI_DISPLAY_TERMINAL_H_

#include <termios.h>

#include <optional>
#include <string>

#include "absl/status/status.h"

namespace ema {

inline constexpr const char* kEraseToEnd = "\x1b[K";

// Whether `fd` is a terminal that takes escape sequences.
bool IsTerminal(int fd);

struct TerminalSize {
  bool operator==(const TerminalSize&) const = default;

  int rows = 24;
  int columns = 80;
};

TerminalSize SizeOf(int fd);

// From now on Ctrl-C, SIGTERM and the like do not end the process, and make CheckStop CANCELLED.
void CatchStopSignals();
absl::Status CheckStop();

// Takes over the terminal of stdout, and leaves it as it was. One at a time, for one thread.
class Screen {
 public:
  Screen();
  ~Screen();
  Screen(const Screen&) = delete;
  Screen& operator=(const Screen&) = delete;

  // Shows as much of the lines as fits.
  void Show(std::string text);

  // Deals with keys, Ctrl-Z and a new size. Call it often. CANCELLED once the user has quit.
  absl::Status Attend();

 private:
  void Enter();
  void Leave();
  void Draw();

  std::optional<termios> keyboard_;  // As it was, if stdin is ours.
  std::string text_;
  TerminalSize size_;
  bool quit_ = false;
};

}  // namespace ema

#endif  // EMA_CLIENT_CLI_DISPLAY_TERMINAL_H_
