// How the daemon's process uses its descriptors, its heap and its address space.

#ifndef EMA_SERVER_DAEMON_PROCESS_H_
#define EMA_SERVER_DAEMON_PROCESS_H_

namespace ema {

// Call it before any thread exists.
void ConfigureProcess();

}  // namespace ema

#endif  // EMA_SERVER_DAEMON_PROCESS_H_
