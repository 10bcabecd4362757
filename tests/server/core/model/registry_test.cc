// The core with no RPCs in front of it, which is what the thread sanitizer can check.

#include "server/core/model/registry.h"

#include <atomic>
#include <cmath>
#include <cstring>
#include <random>
#include <thread>

#include "server/core/intake/streamed_weights.h"
#include "tests/support/cpp/expect_status.h"

namespace ema {
namespace {

// Several chunks, and an odd tail.
constexpr int64_t kElements = 300'001;

absl::string_view BytesOf(const std::vector<float>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)};
}

std::span<const float> ValuesOf(const HeldSnapshot& snapshot) {
  const HeldSnapshot::Tensor& tensor = snapshot.tensors.front();
  return {reinterpret_cast<const float*>(snapshot.buffers[tensor.buffer]->data() + tensor.offset),
          static_cast<size_t>(tensor.spec.elements())};
}

class Core : public testing::Test {
 protected:
  struct Trainer {
    std::shared_ptr<Model> model;
    uint64_t id;

    Update Begin(int64_t step) const {
      return std::get<Update>(model->BeginPush({id, step}).value());
    }

    static void Fill(Update& update, float value) {
      const std::vector<float> weights(kElements, value);
      const WeightsPart part{
          0, {reinterpret_cast<const std::byte*>(weights.data()), 4}, 0, kElements};
      EXPECT_TRUE(IsOk(update.Apply({&part, 1})));
    }

    absl::StatusOr<PushResult> Finish(const Update& update, bool commit = true) const {
      return model->FinishPush(update, {}, [&] { return commit; });
    }

    void Push(int64_t step, float value) const {
      Update update = Begin(step);
      Fill(update, value);
      EXPECT_EQ(Finish(update).value().outcome, PushOutcome::kApplied);
    }

    float First() const { return ValuesOf(model->Snapshot("", {}).value()).front(); }
  };

  // One tensor of zeros, with a track at decay 0.5 and one that follows the weights.
  Trainer Register(const std::string& name) {
    const Registration registration{.name = name,
                                    .tracks = {{"half", {Constant{0.5}}}, {"last", {Constant{0}}}},
                                    .manifest = {{.name = "w", .shape = {kElements}}},
                                    .if_exists = IfExists::kReplace};
    const Placement placement = std::get<Placement>(registry_.Admit(registration).value());
    Upload upload = Upload::Begin(placement, registration).value();
    EXPECT_TRUE(IsOk(upload.Read(BytesOf(std::vector<float>(kElements)))));
    const uint64_t id =
        registry_.Install(registration, placement, std::move(upload).Finish().value())
            .value()
            .tracker_id;
    return {registry_.Find(name).value(), id};
  }

  Devices devices_{"cpu", 3, nullptr};
  Registry registry_{devices_};
};

TEST_F(Core, ReadersSeeWholeUnchangingVersionsWhileTwoModelsTrain) {
  constexpr int kSteps = 60;
  const std::vector<Trainer> trainers = {Register("a"), Register("b")};
  std::vector<std::jthread> threads;
  for (const Trainer& trainer : trainers) {
    threads.emplace_back([&] {
      for (int step = 1; step <= kSteps; ++step) trainer.Push(step, static_cast<float>(step));
    });
    for (const std::string track : {"half", "last"}) {
      threads.emplace_back([&, track] {
        for (int64_t step = 0; step < kSteps;) {
          const uint64_t seen = registry_.changes();
          const HeldSnapshot snapshot = trainer.model->Snapshot(track, {}).value();
          registry_.RequestTending();
          step = snapshot.progress.step;
          // Let the trainer get ahead before the snapshot is read.
          if (step < kSteps) registry_.WaitForChange(seen, std::chrono::seconds(1));
          const auto n = static_cast<double>(step);
          const double expected = track == "last" ? n : n - 1 + std::pow(0.5, n);
          const std::span<const float> values = ValuesOf(snapshot);
          ASSERT_NEAR(values.front(), expected, 1e-5);
          ASSERT_EQ(std::count(values.begin(), values.end(), values.front()), kElements);
          ASSERT_GE(trainer.model->Stats().step, step);
        }
      });
    }
  }
}

TEST_F(Core, HoldsTwoBuffersATrackAndWhatReadersHold) {
  constexpr int64_t kBuffer = kElements * sizeof(float);
  const Trainer trainer = Register("a");
  for (int step = 1; step <= 5; ++step) trainer.Push(step, 1);
  EXPECT_EQ(trainer.model->Stats().bytes_held, 4 * kBuffer);
  {
    const HeldSnapshot one = trainer.model->Snapshot("", {}).value();
    const HeldSnapshot same = trainer.model->Snapshot("", {}).value();
    for (int step = 6; step <= 10; ++step) trainer.Push(step, 1);
    EXPECT_EQ(trainer.model->Stats().bytes_held, 5 * kBuffer);
    EXPECT_EQ(trainer.model->Stats().reader_bytes, kBuffer);
  }
  EXPECT_EQ(trainer.model->Stats().reader_bytes, 0);
}

TEST_F(Core, AnUpdateThatIsDroppedOrRevokedChangesNothing) {
  const Trainer trainer = Register("a");
  {
    Update dropped = trainer.Begin(1);
    Trainer::Fill(dropped, 8);
  }
  Update revoked = trainer.Begin(1);
  Trainer::Fill(revoked, 8);
  EXPECT_EQ(trainer.Finish(revoked, false).value().outcome, PushOutcome::kRevoked);
  EXPECT_EQ(trainer.First(), 0);
  trainer.Push(2, 8);
  EXPECT_EQ(trainer.First(), 6);
}

TEST_F(Core, OfTwoUpdatesFromOneVersionOnlyTheFirstToFinishCounts) {
  const Trainer trainer = Register("a");
  Update twin = trainer.Begin(1);
  Update later = trainer.Begin(2);
  Trainer::Fill(twin, 100);
  Trainer::Fill(later, 100);
  trainer.Push(1, 8);
  EXPECT_EQ(trainer.Finish(twin).value().outcome, PushOutcome::kRepeated);
  EXPECT_TRUE(Fails(trainer.Finish(later), absl::StatusCode::kAborted, "one step at a time"));
  EXPECT_EQ(trainer.First(), 4);
}

TEST_F(Core, AnUpdateUnderWayFailsWhenItsModelIsReplacedOrDeleted) {
  const Trainer replaced = Register("a");
  const Update first = replaced.Begin(1);
  const Trainer deleted = Register("a");
  const Update second = deleted.Begin(1);
  ASSERT_TRUE(IsOk(registry_.Delete("a")));
  EXPECT_TRUE(Fails(replaced.Finish(first), absl::StatusCode::kPermissionDenied, "replaced"));
  EXPECT_TRUE(Fails(deleted.Finish(second), absl::StatusCode::kNotFound, "deleted"));
}

TEST_F(Core, AStreamGivesTheSameAverageWhereverItIsCut) {
  std::mt19937 random(6);
  std::vector<float> weights(kElements);
  for (float& weight : weights) weight = std::normal_distribution<float>()(random);
  for (const size_t longest : {7, 5000, 2'000'000}) {
    const Trainer trainer = Register("a");
    Update update = trainer.Begin(1);
    StreamedWeights stream = StreamedWeights::For(update).value();
    for (absl::string_view rest = BytesOf(weights); !rest.empty();) {
      const absl::string_view piece = rest.substr(0, random() % longest);
      ASSERT_TRUE(IsOk(stream.Read(piece)));
      rest.remove_prefix(piece.size());
    }
    ASSERT_TRUE(IsOk(update.Apply(stream.Finish().value())));
    ASSERT_TRUE(IsOk(trainer.Finish(update)));
    const HeldSnapshot snapshot = trainer.model->Snapshot("", {}).value();
    for (int64_t i = 0; i < kElements; ++i) ASSERT_EQ(ValuesOf(snapshot)[i], weights[i] / 2) << i;
  }
}

}  // namespace
}  // namespace ema
