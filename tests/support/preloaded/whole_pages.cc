// Preloaded under `qemu-aarch64 -p 65536`. A kernel maps whole pages, but qemu 7.2 fails any system
// call that reaches into the rest of a library's last one. gRPC's poller keeps its events there.

#include <link.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <span>

namespace {

int OpenLastPage(dl_phdr_info* library, size_t /*size*/, void* /*data*/) {
  const auto page = static_cast<size_t>(getpagesize());
  for (const auto& segment : std::span(library->dlpi_phdr, library->dlpi_phnum)) {
    if (segment.p_type != PT_LOAD || (segment.p_flags & PF_W) == 0) continue;
    const size_t end = library->dlpi_addr + segment.p_vaddr + segment.p_filesz;
    syscall(SYS_mprotect, end / page * page, page, PROT_READ | PROT_WRITE);
  }
  return 0;
}

}  // namespace

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): its names are reserved ones.
extern "C" [[gnu::visibility("default")]] int epoll_create1(int flags) noexcept {
  dl_iterate_phdr(OpenLastPage, nullptr);
  return static_cast<int>(syscall(SYS_epoll_create1, flags));
}
