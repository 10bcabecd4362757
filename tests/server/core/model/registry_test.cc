// The core with no RPCs in front of it, which is what the thread sanitizer can check.

#include "server/core/model/registry.h"

#include <array>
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

WeightsPart PartOf(const std::vector<float>& weights) {
  return {0, {reinterpret_cast<const std::byte*>(weights.data()), 4}, 0, kElements};
}

std::span<const float> ValuesOf(const ServedSnapshot& snapshot) {
  const ServedSnapshot::Tensor& tensor = snapshot.tensors.front();
  return {reinterpret_cast<const float*>(snapshot.buffers[tensor.buffer]->data() + tensor.offset),
          static_cast<size_t>(tensor.spec.elements())};
}

class Core : public testing::Test {
 protected:
  struct Trainer {
    std::shared_ptr<Model> model;
    uint64_t id;

    Update Begin(int64_t step) const {
      return std::get<Update>(model->run().BeginPush({id, step}).value());
    }

    static void Fill(Update& update, float value) {
      const std::vector<float> weights(kElements, value);
      EXPECT_TRUE(IsOk(update.Apply({{PartOf(weights)}})));
    }

    absl::StatusOr<PushResult> Finish(Update& update, Borrow borrow = {}) const {
      return model->FinishPush({id, update.next().step()}, update, {}, std::move(borrow));
    }

    PushResult Push(int64_t step, float value, Borrow borrow = {}) const {
      const std::vector<float> weights(kElements, value);
      Update update = Begin(step);
      const PushResult result =
          model->FinishPush({id, step}, update, {{PartOf(weights)}}, std::move(borrow)).value();
      EXPECT_EQ(result.outcome, PushOutcome::kApplied);
      return result;
    }

    float First() const { return ValuesOf(model->pins().Snapshot("", {}).value()).front(); }
  };

  // One tensor of zeros, with a track at decay 0.5 and one that follows the weights.
  Trainer Register(const std::string& name, UpdateMode mode = UpdateMode::kShared) {
    const Registration registration{.name = name,
                                    .tracks = {{"half", {Constant{0.5}}}, {"last", {Constant{0}}}},
                                    .manifest = {{.name = "w", .shape = {kElements}}},
                                    .if_exists = IfExists::kReplace};
    Placement placement = std::get<Placement>(registry_.Admit(registration).value());
    placement.mode = mode;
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

TEST_F(Core, ReadersSeeWholeUnchangingVersionsWhileModelsTrain) {
  constexpr int kSteps = 60;
  const std::vector<Trainer> trainers = {Register("a"), Register("b"),
                                         Register("c", UpdateMode::kInPlace)};
  std::vector<std::jthread> threads;
  for (const Trainer& trainer : trainers) {
    threads.emplace_back([&] {
      for (int step = 1; step <= kSteps; ++step) trainer.Push(step, static_cast<float>(step));
    });
    for (const std::string track : {"half", "last"}) {
      threads.emplace_back([&, track] {
        for (int64_t step = 0; step < kSteps;) {
          const uint64_t seen = registry_.changes();
          const ServedSnapshot snapshot = trainer.model->pins().Snapshot(track, {}).value();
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
    const ServedSnapshot one = trainer.model->pins().Snapshot("", {}).value();
    const ServedSnapshot same = trainer.model->pins().Snapshot("", {}).value();
    for (int step = 6; step <= 10; ++step) trainer.Push(step, 1);
    EXPECT_EQ(trainer.model->Stats().bytes_held, 5 * kBuffer);
    EXPECT_EQ(trainer.model->Stats().reader_bytes, kBuffer);
  }
  EXPECT_EQ(trainer.model->Stats().reader_bytes, 0);
}

TEST_F(Core, AShadowInPlaceOnTheHostHoldsOneBufferATrackAndItsReadersGetCopies) {
  const Trainer trainer = Register("a", UpdateMode::kInPlace);
  const std::shared_ptr<Reservation> reserved = trainer.model->pins().Reserve(1).value();
  trainer.Push(1, 8);
  ASSERT_TRUE(trainer.model->pins().PinReserved());
  const ServedSnapshot snapshot = trainer.model->pins().Snapshot("", {}).value();
  trainer.Push(2, 8);
  EXPECT_EQ(trainer.First(), 6);
  EXPECT_EQ(ValuesOf(snapshot).front(), 4);
  EXPECT_EQ(ValuesOf(reserved->Snapshot("", {}).value()).front(), 4);
  EXPECT_EQ(trainer.model->Stats().bytes_held, 2 * kElements * sizeof(float));
}

TEST_F(Core, ALoanThatIsRevokedAfterAnUpdateInPlaceIsCountedAndNotUndone) {
  const Trainer trainer = Register("a", UpdateMode::kInPlace);
  alignas(8) std::array<std::byte, 8> memory{};
  const CommitWord word(memory.data(), 1);
  word.Open(PushState::kLent);
  EXPECT_TRUE(trainer.Push(1, 8, {memory.data(), 1, [&] { return word.Revoke(); }}).disturbed);
  EXPECT_EQ(trainer.First(), 4);
  EXPECT_EQ(trainer.model->Stats().disturbed, 1);
}

TEST_F(Core, AnUpdateThatIsDroppedOrRevokedChangesNothing) {
  const Trainer trainer = Register("a");
  {
    Update dropped = trainer.Begin(1);
    Trainer::Fill(dropped, 8);
  }
  Update revoked = trainer.Begin(1);
  Trainer::Fill(revoked, 8);
  alignas(8) std::array<std::byte, 8> word{};
  CommitWord(word.data(), 1).Open(PushState::kRevoked);
  EXPECT_EQ(trainer.Finish(revoked, {word.data(), 1, nullptr}).value().outcome,
            PushOutcome::kRevoked);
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
  Update first = replaced.Begin(1);
  const Trainer deleted = Register("a");
  Update second = deleted.Begin(1);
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
    const ServedSnapshot snapshot = trainer.model->pins().Snapshot("", {}).value();
    for (int64_t i = 0; i < kElements; ++i) ASSERT_EQ(ValuesOf(snapshot)[i], weights[i] / 2) << i;
  }
}

}  // namespace
}  // namespace ema
