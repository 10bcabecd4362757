#include "client/cli/display/terminal.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdlib>
#include <iostream>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace ema {
namespace {

// The alternate screen, with no cursor and no wrapping of lines.
constexpr const char* kEnter = "\x1b[?1049h\x1b[?25l\x1b[?7l";
constexpr const char* kLeave = "\x1b[?7h\x1b[?25h\x1b[?1049l";

std::atomic<bool> stopped = false;
std::atomic<bool> suspended = false;

// The first so many characters of UTF-8.
absl::string_view Cut(absl::string_view line, int columns) {
  for (size_t i = 0; i < line.size(); ++i) {
    if ((line[i] & 0xC0) != 0x80 && columns-- == 0) return line.substr(0, i);
  }
  return line;
}

}  // namespace

bool IsTerminal(int fd) {
  const char* kind = std::getenv("TERM");
  return isatty(fd) == 1 && (kind == nullptr || absl::string_view(kind) != "dumb");
}

TerminalSize SizeOf(int fd) {
  winsize size{};
  if (ioctl(fd, TIOCGWINSZ, &size) != 0 || size.ws_row == 0 || size.ws_col == 0) return {};
  return {size.ws_row, size.ws_col};
}

void CatchStopSignals() {
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGQUIT}) {
    std::signal(signal, [](int /*signal*/) { stopped = true; });
  }
}

absl::Status CheckStop() {
  return stopped ? absl::CancelledError("interrupted") : absl::OkStatus();
}

Screen::Screen() {
  std::signal(SIGTSTP, [](int /*signal*/) { suspended = true; });
  Enter();
}

Screen::~Screen() {
  Leave();
  std::signal(SIGTSTP, SIG_DFL);
}

void Screen::Enter() {
  // A job in the background would be stopped for touching the keyboard.
  if (termios mode{}; tcgetpgrp(STDIN_FILENO) == getpgrp() && tcgetattr(STDIN_FILENO, &mode) == 0) {
    keyboard_ = mode;
    mode.c_lflag &= ~(ICANON | ECHO);
    mode.c_cc[VMIN] = mode.c_cc[VTIME] = 0;  // A read does not wait.
    tcsetattr(STDIN_FILENO, TCSANOW, &mode);
  }
  std::cout << kEnter;
  Draw();
}

void Screen::Leave() {
  std::cout << kLeave << std::flush;
  if (keyboard_) tcsetattr(STDIN_FILENO, TCSANOW, &*keyboard_);
  keyboard_.reset();
}

void Screen::Show(std::string text) {
  text_ = std::move(text);
  Draw();
}

void Screen::Draw() {
  size_ = SizeOf(STDOUT_FILENO);
  std::vector<std::string> lines = absl::StrSplit(text_, '\n');
  if (lines.back().empty()) lines.pop_back();
  if (const int64_t over = std::ssize(lines) - size_.rows; over > 0) {
    lines[size_.rows - 1] = absl::StrCat("and ", over + 1, " more lines");
  }
  lines.resize(size_.rows);
  std::string frame;
  for (int row = 0; row < size_.rows; ++row) {
    absl::StrAppend(&frame, "\x1b[", row + 1, "H", kEraseToEnd, Cut(lines[row], size_.columns));
  }
  std::cout << frame << std::flush;
}

absl::Status Screen::Attend() {
  for (char key = 0; keyboard_ && read(STDIN_FILENO, &key, 1) == 1;) quit_ |= key == 'q';
  if (suspended.exchange(false)) {
    Leave();
    raise(SIGSTOP);
    Enter();
  }
  if (SizeOf(STDOUT_FILENO) != size_) Draw();
  return quit_ ? absl::CancelledError("quit") : CheckStop();
}

}  // namespace ema
