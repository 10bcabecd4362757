#include "common/protocol/byte_stream.h"

#include <array>
#include <random>

#include "tests/support/cpp/expect_status.h"

namespace ema {
namespace {

TEST(ByteStream, CarriesTensorsOfAnySizeInMessagesUnderTheLimit) {
  std::mt19937 random(2);
  std::vector<std::vector<std::byte>> sent;
  for (const int64_t size : {0, 3, 3'000'000, 0, 6, 1'048'575}) {
    for (std::byte& byte : sent.emplace_back(size)) byte = static_cast<std::byte>(random());
  }
  std::vector<std::vector<std::byte>> received;
  std::vector<StreamedTensor> tensors;
  ByteStreamScatter scatter;
  for (const std::vector<std::byte>& bytes : sent) {
    tensors.push_back({{bytes.data(), 3}, std::ssize(bytes) / 3});
    scatter.Expect("t", received.emplace_back(bytes.size()).data(), std::ssize(bytes));
  }
  ASSERT_TRUE(IsOk(WriteByteStream(tensors, [&](std::string& message) {
    EXPECT_LE(std::ssize(message), kMessageBytes);
    return scatter.Read(message);
  })));
  EXPECT_TRUE(IsOk(scatter.CheckComplete()));
  EXPECT_TRUE(received == sent);
}

TEST(ByteStream, NamesTheTensorThatIsCutAndRefusesExtraBytes) {
  std::array<std::byte, 8> memory{};
  ByteStreamScatter scatter;
  scatter.Expect("a", memory.data(), 4);
  scatter.Expect("b", memory.data() + 4, 4);
  ASSERT_TRUE(IsOk(scatter.Read("1234")));
  EXPECT_TRUE(Fails(scatter.CheckComplete(), absl::StatusCode::kInvalidArgument,
                    "tensor \"b\", after 4 of 8 bytes"));
  EXPECT_TRUE(Fails(scatter.Read("56789"), absl::StatusCode::kInvalidArgument, "more than the 8"));
}

}  // namespace
}  // namespace ema
