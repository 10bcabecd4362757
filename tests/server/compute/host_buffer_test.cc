#include "server/compute/host_buffer.h"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>

#include "absl/strings/str_cat.h"
#include "tests/support/cpp/expect_status.h"

namespace ema {
namespace {

TEST(HostBuffer, IsSharedUntilTheLastMappingIsGoneEvenInAForkedChild) {
  MemoryBudget budget;
  const std::unique_ptr<Buffer> buffer = AllocateHostBuffer(4096, budget).value();
  EXPECT_FALSE(buffer->IsShared());
  Mapping mapping =
      Mapping::OfFile(buffer->Share().value(), 4096, Mapping::Access::kPrivate).value();
  EXPECT_TRUE(buffer->IsShared());

  std::array<int, 2> gate{};
  ASSERT_EQ(pipe(gate.data()), 0);
  const pid_t child = fork();
  if (child == 0) {
    close(gate[1]);
    char byte = 0;
    _exit(static_cast<int>(read(gate[0], &byte, 1)));
  }
  mapping = Mapping();
  EXPECT_TRUE(buffer->IsShared());
  for (const int end : gate) close(end);
  ASSERT_EQ(waitpid(child, nullptr, 0), child);
  EXPECT_FALSE(buffer->IsShared());
}

TEST(HostBuffer, CannotBeWrittenOrResizedByAReaderThatOpensItAgain) {
  MemoryBudget budget;
  const std::unique_ptr<Buffer> buffer = AllocateHostBuffer(4096, budget).value();
  const Fd shared = buffer->Share().value();
  const Fd reopened(open(absl::StrCat("/proc/self/fd/", shared.get()).c_str(), O_RDWR));
  for (const Fd* fd : {&shared, &reopened}) {
    EXPECT_FALSE(Mapping::OfFile(*fd, 4096, Mapping::Access::kWrite).ok());
    EXPECT_EQ(write(fd->get(), "x", 1), -1);
    EXPECT_EQ(ftruncate(fd->get(), 0), -1);
    EXPECT_EQ(fallocate(fd->get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, 4096), -1);
  }
  const Mapping own = Mapping::OfFile(shared, 4096, Mapping::Access::kPrivate).value();
  own.data()[0] = std::byte{1};
  EXPECT_EQ(buffer->data()[0], std::byte{0});
}

TEST(HostBuffer, IsChargedAndKeepsEachReadersClaimUntilThatReaderLetsGo) {
  MemoryBudget budget(4096);
  Quota readers(2);
  std::unique_ptr<Buffer> buffer = AllocateHostBuffer(4096, budget).value();
  std::array<Fd, 2> shared = {buffer->Share(readers.TryTake(1)).value(),
                              buffer->Share(readers.TryTake(1)).value()};
  buffer.reset();
  shared[0] = Fd();
  EXPECT_TRUE(Fails(budget.Reserve(1), absl::StatusCode::kResourceExhausted, "--max-memory"));
  EXPECT_EQ(readers.used(), 1);
  shared[1] = Fd();
  EXPECT_TRUE(IsOk(budget.Reserve(4096)));
  EXPECT_EQ(readers.used(), 0);
}

}  // namespace
}  // namespace ema
