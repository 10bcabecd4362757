// The program emad loads LibTorch and then the daemon, each with symbols of its own, as Python
// loads torch and an extension. It needs only the C library. What a program links comes first for
// every library, and conda's LibTorch cannot run on the daemon's Protobuf or on an older libstdc++.

#include "server/daemon/loader.h"

#include <dlfcn.h>

#include <cstdio>

#include "server/compute/libtorch/libtorch_file.h"

namespace {

decltype(&EmadAccept) accept_in_daemon = nullptr;

}  // namespace

// Only a program's own definition takes the place of the C library's. See accept.cc.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): its names are reserved ones.
extern "C" [[gnu::visibility("default")]] int accept4(int listener, sockaddr* address,
                                                      socklen_t* size, int flags) {
  return accept_in_daemon(listener, address, size, flags);
}

int main(int argc, char** argv) {
  ema::OpenLibTorchFile();  // A failure is reported by the daemon, which can do --help without it.
  void* daemon = dlopen("libemad.so", RTLD_NOW | RTLD_LOCAL);
  if (daemon == nullptr) {
    std::fprintf(stderr, "emad: it is not installed whole: %s\n", dlerror());
    return 1;
  }
  accept_in_daemon = reinterpret_cast<decltype(&EmadAccept)>(dlsym(daemon, "EmadAccept"));
  return reinterpret_cast<decltype(&EmadMain)>(dlsym(daemon, "EmadMain"))(argc, argv);
}
