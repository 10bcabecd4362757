#include "server/compute/slide.h"

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstring>
#include <limits>
#include <random>
#include <vector>

#include "common/os/memfd.h"
#include "common/tensor/tensor.h"
#include "server/compute/host_device.h"

namespace ema {
namespace {

using Action = BlendInput::Action;
using Bytes = std::vector<std::byte>;

// Tensors of every kind and of random sizes, and what Device::Blend makes of them.
class Tensors {
 public:
  Tensors(int seed, int64_t largest) : random_(seed) {
    for (int i = 0; i < 24; ++i) {
      const int64_t rows = i == 5 ? 0 : 1 + static_cast<int64_t>(random_() % largest);
      const std::array kinds = {
          BlendInput{{nullptr, 4}, Dtype::kFloat32, 0, 0, Action::kAverage},
          BlendInput{{nullptr, 2}, Dtype::kBFloat16, 0, 0, Action::kAverage},
          BlendInput{{nullptr, 8}, Dtype::kComplex64, 0, 0, Action::kAverage},
          BlendInput{{nullptr, 4}, Dtype::kFloat32, 0, 0, Action::kCheckAndCopy},
          BlendInput{{nullptr, 3}, Dtype::kOpaque, 0, 0, Action::kCopy}};
      BlendInput& input = inputs.emplace_back(kinds[i % kinds.size()]);
      input.elements = 2 * rows;
      input.offset = RoundUp(bytes, kTensorAlignment);
      bytes = input.offset + input.elements * input.StoredSize(Dtype::kFloat32);
      input.weights.data = weights.emplace_back(Random(input.elements * 8)).data();
      if (i % 3 != 0 || rows == 0) continue;
      const std::vector<int64_t>& both =
          shapes_.emplace_back(std::vector<int64_t>{rows, 2, 1, rows});
      input.weights.shape = std::span(both).first(2);
      input.weights.strides = std::span(both).last(2);
    }
  }

  // Finite as floats of any width.
  Bytes Random(int64_t size) {
    Bytes made(size);
    for (size_t i = 0; i < made.size(); ++i) made[i] = std::byte(i % 2 == 0 ? random_() : 0x3F);
    return made;
  }

  Bytes Blended(const Bytes& from, double rate) {
    Bytes to(bytes);
    const BlendTrack track{from.data(), to.data(), rate};
    EXPECT_FALSE(host.Blend(inputs, {&track, 1}, Dtype::kFloat32, nullptr)->non_finite);
    return to;
  }

  bool Same(const std::byte* one, const Bytes& other) const {
    return std::ranges::all_of(inputs, [&](const BlendInput& input) {
      return std::memcmp(one + input.offset, other.data() + input.offset,
                         input.elements * input.StoredSize(Dtype::kFloat32)) == 0;
    });
  }

  HostDevice host{3};
  std::vector<Bytes> weights;
  std::vector<BlendInput> inputs;
  int64_t bytes = 0;

 private:
  std::mt19937 random_;
  std::vector<std::vector<int64_t>> shapes_;
};

// The largest has several stripes.
constexpr std::array<int64_t, 3> kLargest = {20, 3000, 250'000};

TEST(Slide, GivesTheBitsOfABlendIntoSpareBuffersWhicheverWayEachTrackMoves) {
  for (const int64_t largest : kLargest) {
    Tensors tensors(1, largest);
    const Slide slide(tensors.bytes);
    std::array<Bytes, 2> expected = {tensors.Random(tensors.bytes), tensors.Random(tensors.bytes)};
    std::array<Bytes, 2> buffers = {Bytes(slide.buffer_bytes()), Bytes(slide.buffer_bytes())};
    std::array tracks = {SlidingTrack{buffers[0].data(), 0},
                         SlidingTrack{buffers[1].data(), slide.Opposite(0)}};
    for (const int i : {0, 1}) std::ranges::copy(expected[i], tracks[i].buffer + tracks[i].to);
    for (const double rate : {0.25, 0.001, 1.0}) {
      for (SlidingTrack& track : tracks) {
        track = {track.buffer, slide.Opposite(track.to), rate};
        slide.Begin(track);
      }
      slide.Run(tensors.inputs, tracks, Dtype::kFloat32, tensors.host.pool(), nullptr);
      for (const int i : {0, 1}) {
        expected[i] = tensors.Blended(expected[i], rate);
        ASSERT_TRUE(tensors.Same(tracks[i].buffer + tracks[i].to, expected[i])) << largest;
      }
    }
  }
}

// Runs the update in a process of its own, which dies at its first write to one page.
void RunUntilItWrites(std::byte* page, const std::function<void()>& update) {
  const pid_t child = fork();
  if (child == 0) {
    std::signal(SIGSEGV, _exit);
    mprotect(page, PageSize(), PROT_READ);
    update();
    _exit(0);
  }
  waitpid(child, nullptr, 0);
}

TEST(Slide, CanBeCompletedWhereverItWasCutShort) {
  std::mt19937 random(2);
  ThreadPool one_thread(1);
  for (const int64_t largest : kLargest) {
    Tensors tensors(3, largest);
    const Slide slide(tensors.bytes);
    const Bytes before = tensors.Random(tensors.bytes);
    const Bytes expected = tensors.Blended(before, 0.25);
    const Mapping buffer = Mapping::OfFile(CreateMemfd("track", slide.buffer_bytes()).value(),
                                           slide.buffer_bytes(), Mapping::Access::kWrite)
                               .value();
    const int64_t pages = (slide.buffer_bytes() - 1) / PageSize() + 1;
    Bytes out(tensors.bytes);
    for (int round = 0; round < 16; ++round) {
      const SlidingTrack track{buffer.data(), round % 2 == 0 ? 0 : slide.Opposite(0), 0.25};
      std::ranges::copy(before, buffer.data() + slide.Opposite(track.to));
      slide.Begin(track);
      // The last page has the counts.
      const int64_t page = round < 2 ? pages - 1 : static_cast<int64_t>(random() % pages);
      RunUntilItWrites(buffer.data() + page * PageSize(), [&] {
        slide.Run(tensors.inputs, {&track, 1}, Dtype::kFloat32, one_thread, nullptr);
      });
      std::ranges::fill(out, std::byte{});
      slide.Complete(tensors.inputs, track, Dtype::kFloat32, tensors.host.pool(), out.data());
      ASSERT_TRUE(tensors.Same(out.data(), expected)) << largest << " at page " << page;
    }
  }
}

TEST(Slide, TakesInNoNanFromALoanThatIsDisturbed) {
  std::array<float, 3> weights = {1, std::numeric_limits<float>::quiet_NaN(), 1};
  const BlendInput input{
      {reinterpret_cast<std::byte*>(weights.data()), 4}, Dtype::kFloat32, 3, 0, Action::kAverage};
  const Slide slide(sizeof(weights));
  std::vector<float> buffer(slide.buffer_bytes() / sizeof(float), 7);
  const SlidingTrack track{reinterpret_cast<std::byte*>(buffer.data()), 0, 0.5};
  ThreadPool pool(1);
  slide.Begin(track);
  slide.Run({&input, 1}, {&track, 1}, Dtype::kFloat32, pool, nullptr);
  EXPECT_EQ(buffer[1], 7);
}

}  // namespace
}  // namespace ema
