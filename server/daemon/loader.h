// What the program emad calls in libemad.so, which holds the daemon. See loader.cc.

#ifndef EMA_SERVER_DAEMON_LOADER_H_
#define EMA_SERVER_DAEMON_LOADER_H_

#include <sys/socket.h>

extern "C" {
[[gnu::visibility("default")]] int EmadMain(int argc, char** argv);
// As accept4.
[[gnu::visibility("default")]] int EmadAccept(int listener, sockaddr* address, socklen_t* size,
                                              int flags);
}

#endif  // EMA_SERVER_DAEMON_LOADER_H_
