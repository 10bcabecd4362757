// Preloaded into a daemon, it stops the process in the middle of an update: at the copy of a tensor
// of 1,237 bytes, if it can remove the file $EMA_STOP_FILE then.

#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <cstring>

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" [[gnu::visibility("default")]] void* memcpy(void* to, const void* from,
                                                       size_t bytes) noexcept {
  constexpr size_t kMarkerBytes = 1237;
  const char* file = bytes == kMarkerBytes ? std::getenv("EMA_STOP_FILE") : nullptr;
  if (file != nullptr && unlink(file) == 0) std::raise(SIGSTOP);
  // Or the compiler would make a call of this function of it.
  void* (*volatile const move)(void*, const void*, size_t) = std::memmove;
  return move(to, from, bytes);
}
