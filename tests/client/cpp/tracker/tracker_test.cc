// The C++ client over plain arrays, against a real daemon.

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <thread>

#include "common/base/status.h"
#include "tests/support/cpp/with_daemon.h"

namespace ema {
namespace {

constexpr int64_t kElements = 400'000;

// One tensor, "w", of equal floats, and after Grow a second.
class ArraySource final : public WeightSource {
 public:
  static constexpr float kNew = 7;

  void Grow() { tensors_ = 2; }

  void Fill(float value) {
    std::fill_n(data_, kElements, value);
    ++writes_;
  }

  bool is_shared() const { return block_ != nullptr; }

  absl::StatusOr<bool> Refresh(std::vector<Weight>& weights) override {
    const auto* bytes = reinterpret_cast<const std::byte*>(data_);
    if (weights.size() == tensors_ && weights[0].data == bytes) return false;
    weights = {{.spec = {.name = "w", .shape = {kElements}}, .data = bytes, .fenced = true}};
    weights.resize(tensors_,
                   {.spec = {.name = "new"}, .data = reinterpret_cast<const std::byte*>(&kNew)});
    return true;
  }

  absl::StatusOr<std::vector<Stamp>> Stamps(const std::vector<size_t>& indices) override {
    ++stamps_taken;
    return std::vector<Stamp>(indices.size(), {reinterpret_cast<uintptr_t>(data_), writes_});
  }

  absl::Status MoveToShared(const std::vector<size_t>& /*indices*/, Allocate allocate) override {
    EMA_ASSIGN_OR_RETURN(const auto blocks, allocate({kElements * sizeof(float)}));
    MoveTo(reinterpret_cast<float*>(blocks[0]->data()));
    block_ = blocks[0];
    return absl::OkStatus();
  }

  absl::Status MoveBack() override {
    MoveTo(own_.data());
    block_.reset();
    return absl::OkStatus();
  }

  int stamps_taken = 0;

 private:
  void MoveTo(float* place) { std::copy_n(std::exchange(data_, place), kElements, place); }

  std::vector<float> own_ = std::vector<float>(kElements);
  float* data_ = own_.data();
  std::shared_ptr<const Mapping> block_;
  int64_t writes_ = 0;
  size_t tensors_ = 1;
};

// The value that all of a snapshot's elements have, or NaN if they differ.
float ValueOf(const Snapshot& snapshot) {
  const auto* values = reinterpret_cast<const float*>(snapshot.Find("w")->data);
  return std::count(values, values + kElements, values[0]) == kElements ? values[0] : std::nanf("");
}

// After pushing w = n at each step n, from 0, at decay 0.5.
double RampAverage(int64_t step) { return static_cast<double>(step) - 1 + std::pow(0.5, step); }

class CppClient : public WithDaemon {
 protected:
  void Train(Tracker& tracker, int steps) {
    for (int i = 0; i < steps; ++i) {
      ASSERT_TRUE(IsOk(tracker.Fence()));
      source_->Fill(static_cast<float>(tracker.step() + 1));
      ASSERT_TRUE(IsOk(tracker.Push()));
    }
  }

  std::shared_ptr<ArraySource> source_ = std::make_shared<ArraySource>();
};

TEST_F(CppClient, AveragesOverEachTransportAndLendsOverSharedMemory) {
  for (const Transport transport : {Transport::kShm, Transport::kStream}) {
    source_->Fill(0);
    TrackerOptions options = Options();
    options.transport = transport;
    options.if_exists = IfExists::kReplace;
    options.threads = 2;
    const std::unique_ptr<Tracker> tracker = Tracker::Create(source_, options).value();
    Train(*tracker, 10);
    EXPECT_FLOAT_EQ(ValueOf(tracker->GetSnapshot("").value()), RampAverage(10));
    const ModelStats stats = MakeClient().Stats("model").value();
    EXPECT_EQ(stats.applied, 10);
    EXPECT_EQ(stats.capture, transport == Transport::kShm ? "lend" : "copy");
    EXPECT_EQ(source_->is_shared(), transport == Transport::kShm);
    EXPECT_TRUE(IsOk(tracker->Close()));
    EXPECT_FALSE(source_->is_shared());
  }
}

TEST_F(CppClient, ARefreshKeepsTheAverageAndNamesTheNewTensor) {
  const std::unique_ptr<Tracker> tracker = Tracker::Create(source_, Options()).value();
  Train(*tracker, 6);
  EXPECT_THAT(tracker->Refresh().value(), testing::IsEmpty());
  source_->Grow();
  EXPECT_TRUE(absl::IsFailedPrecondition(tracker->Push()));
  EXPECT_THAT(tracker->Refresh().value(), testing::ElementsAre("new"));
  Train(*tracker, 6);
  const Snapshot snapshot = tracker->GetSnapshot("").value();
  EXPECT_FLOAT_EQ(ValueOf(snapshot), RampAverage(12));
  EXPECT_EQ(*reinterpret_cast<const float*>(snapshot.Find("new")->data), ArraySource::kNew);
}

TEST_F(CppClient, AWatcherOfARunThatWasOverWarnsOnStderrUnlessItIsHeard) {
  Tracker::Create(std::make_shared<ArraySource>(), Options()).value().reset();
  testing::internal::CaptureStderr();
  const absl::StatusOr<std::optional<Snapshot>> old = MakeClient().Watch("model").value().Next();
  EXPECT_THAT(testing::internal::GetCapturedStderr(), testing::HasSubstr("ignore_finished"));
  EXPECT_TRUE(old.value().has_value());

  const auto hear = [this](const std::string& text) { warnings_.push_back(text); };
  Watcher watcher = MakeClient().Watch("model", {.on_warning = hear}).value();
  EXPECT_TRUE(watcher.Next().value().has_value());
  EXPECT_FALSE(watcher.Next().value().has_value());
  EXPECT_THAT(warnings_, testing::ElementsAre(testing::HasSubstr("had finished at step 0")));
}

TEST_F(CppClient, AnImportJustAfterARestartWorks) {
  const std::string file = folder_ + "/average.safetensors";
  const Client client = MakeClient();
  Tracker::Create(std::make_shared<ArraySource>(), Options()).value().reset();
  ASSERT_TRUE(client.GetSnapshot("model").value().Save(file).ok());
  kill(daemon_, SIGKILL);
  waitpid(daemon_, nullptr, 0);
  StartDaemon();
  EXPECT_EQ(client.Import("copy", file, {.schedule = {Constant{0.5}}}).status(), absl::OkStatus());
}

TEST_F(CppClient, AWatcherThatStartsFirstGetsOnlyRightAveragesAndTheLastOne) {
  int64_t last_seen = 0;
  std::jthread evaluator([&] {
    Watcher watcher = MakeClient().Watch("model", {.timeout = 60}).value();
    while (const std::optional<Snapshot> snapshot = watcher.Next().value()) {
      EXPECT_GT(snapshot->step(), last_seen);
      last_seen = snapshot->step();
      EXPECT_FLOAT_EQ(ValueOf(*snapshot), RampAverage(snapshot->step()));
    }
  });
  Train(*Tracker::Create(source_, Options()).value(), 50);
  evaluator.join();
  EXPECT_EQ(last_seen, 50);
}

TEST_F(CppClient, AWriteDuringALoanMakesAGap) {
  const std::unique_ptr<Tracker> tracker = Tracker::Create(source_, Options()).value();
  Train(*tracker, 6);
  source_->Fill(1000);
  ASSERT_TRUE(IsOk(tracker->Wait()));
  ASSERT_EQ(warnings_.size(), 1);
  EXPECT_TRUE(absl::StrContains(warnings_[0], "step 6 is left out of the average: tensor \"w\""));
  EXPECT_FLOAT_EQ(ValueOf(tracker->GetSnapshot("").value()), RampAverage(5));
}

TEST_F(CppClient, AHungDaemonIsAnErrorAndPublishesNothingWhenItWakes) {
  TrackerOptions options = Options();
  options.client.timeout = 2;
  ASSERT_TRUE(IsOk(Tracker::Create(source_, Options("waits for the daemon to start"))));
  const std::unique_ptr<Tracker> tracker = Tracker::Create(source_, options).value();
  Train(*tracker, 6);
  ASSERT_TRUE(IsOk(tracker->Wait()));
  kill(daemon_, SIGSTOP);
  waitpid(daemon_, nullptr, WUNTRACED);
  Train(*tracker, 1);
  EXPECT_TRUE(Fails(tracker->Wait(), absl::StatusCode::kUnavailable, "no progress in 2 s"));
  source_->Fill(1000);
  kill(daemon_, SIGCONT);
  while (!tracker->Wait().ok()) std::this_thread::yield();
  EXPECT_FLOAT_EQ(ValueOf(tracker->GetSnapshot("").value()), RampAverage(6));
}

TEST_F(CppClient, TheSamplesOfARepeatedPushDoNotReachTheNextDaemon) {
  TrackerOptions options = Options();
  options.tracks[0].schedule = {HalfLife{.samples = 8}};
  const std::unique_ptr<Tracker> tracker = Tracker::Create(source_, options).value();
  source_->Fill(1);
  for (int twice = 0; twice < 2; ++twice)
    ASSERT_TRUE(IsOk(tracker->Push({.step = 1, .samples = 8})));
  ASSERT_TRUE(IsOk(tracker->Wait()));
  kill(daemon_, SIGKILL);
  waitpid(daemon_, nullptr, 0);
  StartDaemon();
  source_->Fill(2);
  ASSERT_TRUE(IsOk(tracker->Push({.samples = 8})));
  ASSERT_TRUE(IsOk(tracker->Wait()));
  EXPECT_FLOAT_EQ(ValueOf(tracker->GetSnapshot("").value()), RampAverage(2));
}

TEST_F(CppClient, TheEndOfARunAtExitRevokesALoanWithoutAskingTheSource) {
  TrackerOptions options = Options();
  options.client.timeout = 1;
  const std::unique_ptr<Tracker> tracker = Tracker::Create(source_, options).value();
  Train(*tracker, 6);
  const int asked = source_->stamps_taken;
  kill(daemon_, SIGKILL);
  waitpid(std::exchange(daemon_, 0), nullptr, 0);
  EXPECT_TRUE(Fails(tracker->EndRunAtExit(false), absl::StatusCode::kUnavailable, "are lost"));
  EXPECT_EQ(source_->stamps_taken, asked);
}

TEST_F(CppClient, ASavedStateTakesTheAverageBack) {
  const std::unique_ptr<Tracker> tracker = Tracker::Create(source_, Options()).value();
  Train(*tracker, 5);
  const TrackerState state = tracker->SaveState().value();
  Train(*tracker, 5);
  EXPECT_TRUE(Fails(tracker->Push({.step = 6}), absl::StatusCode::kOutOfRange,
                    "step 6 is not ahead of step 10"));
  ASSERT_TRUE(IsOk(tracker->LoadState(state)));
  Train(*tracker, 2);
  EXPECT_FLOAT_EQ(ValueOf(tracker->GetSnapshot("").value()), RampAverage(7));
}

TEST_F(CppClient, ATrackerThatAwaitsAStateRegistersWithIt) {
  const std::unique_ptr<Tracker> first = Tracker::Create(source_, Options("first")).value();
  Train(*first, 5);
  TrackerState state = first->SaveState().value();
  ASSERT_TRUE(IsOk(first->Close()));

  TrackerOptions options = Options();
  options.await_state = true;
  const std::unique_ptr<Tracker> tracker = Tracker::Create(source_, options).value();
  EXPECT_EQ(MakeClient().Models().value(), std::vector<std::string>{"first"});
  for (const absl::Status& status :
       {tracker->Push(), tracker->Wait(), tracker->GetSnapshot("").status(),
        tracker->SaveState().status()}) {
    EXPECT_TRUE(Fails(status, absl::StatusCode::kAborted, "awaits a saved state"));
  }
  EXPECT_TRUE(IsOk(tracker->Fence()));
  EXPECT_TRUE(IsOk(tracker->EndLoan()));

  state.tracks[0].schedule = "";
  ASSERT_TRUE(IsOk(tracker->LoadState(state)));
  Train(*tracker, 2);
  EXPECT_FLOAT_EQ(ValueOf(tracker->GetSnapshot("").value()), RampAverage(7));
  EXPECT_TRUE(warnings_.empty());
  state.tracks[0].schedule = "Uniform()";
  ASSERT_TRUE(IsOk(tracker->LoadState(state)));
  EXPECT_EQ(warnings_.size(), 1);
}

TEST_F(CppClient, ATrackerThatAwaitsAStateNeedsNoDaemonUntilThen) {
  TrackerOptions options = Options();
  options.await_state = true;
  options.client.address = address_ + ".absent";
  EXPECT_TRUE(IsOk(Tracker::Create(source_, options).value()->Close()));
  options.tracks[0].schedule.every = 0;
  EXPECT_TRUE(
      Fails(Tracker::Create(source_, options), absl::StatusCode::kInvalidArgument, "every must"));
}

TEST_F(CppClient, ATransientModelOutlivesALoadedStateButNotItsRun) {
  TrackerOptions options = Options();
  options.transient = true;
  const std::unique_ptr<Tracker> tracker = Tracker::Create(source_, options).value();
  Train(*tracker, 3);
  ASSERT_TRUE(IsOk(tracker->LoadState(tracker->SaveState().value())));
  Train(*tracker, 2);
  const Snapshot last = tracker->GetSnapshot("").value();
  ASSERT_TRUE(IsOk(tracker->Close()));
  EXPECT_TRUE(MakeClient().Models().value().empty());
  EXPECT_FLOAT_EQ(ValueOf(last), RampAverage(5));
}

TEST_F(CppClient, AHoldKeepsATransientModelAndAForkedChildCannotEndIt) {
  const Client client = MakeClient();
  std::unique_ptr<ModelHold> hold = client.Hold("model").value();
  const pid_t child = fork();
  if (child == 0) {
    hold.reset();
    _exit(0);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);

  TrackerOptions options = Options();
  options.transient = true;
  Train(*Tracker::Create(source_, options).value(), 3);
  EXPECT_FLOAT_EQ(ValueOf(client.GetSnapshot("model").value()), RampAverage(3));
  hold.reset();
  while (!client.Models().value().empty()) std::this_thread::yield();
}

TEST_F(CppClient, ATrackerGoesOnFromAnImportedFile) {
  const Client client = MakeClient();
  const std::string file = folder_ + "/w.safetensors";
  Train(*Tracker::Create(source_, Options("first")).value(), 5);
  ASSERT_TRUE(IsOk(client.GetSnapshot("first", {{.dtype = Dtype::kFloat64}}).value().Save(file)));
  const ImportOptions import{.schedule = {Constant{0.5}}};
  EXPECT_EQ(client.Import("model", file, import).value().step, 5);
  EXPECT_TRUE(Fails(client.Import("model", file, import), absl::StatusCode::kAlreadyExists, file));

  TrackerOptions options = Options();
  options.if_exists = IfExists::kResume;
  const std::unique_ptr<Tracker> tracker = Tracker::Create(source_, options).value();
  source_->Fill(6);
  ASSERT_TRUE(IsOk(tracker->Push({.step = 6})));
  EXPECT_FLOAT_EQ(ValueOf(tracker->GetSnapshot("").value()), RampAverage(6));
  EXPECT_TRUE(warnings_.empty());
}

TEST_F(CppClient, CountsEachStageOfATransferFromZeroToItsTotal) {
  std::vector<std::pair<int64_t, int64_t>> calls;
  const auto note = [&](int64_t done, int64_t total) { calls.emplace_back(done, total); };
  const auto expect_stage = [&](int64_t total) {
    ASSERT_GT(calls.size(), 2U);
    EXPECT_EQ(calls.front(), std::pair(int64_t{0}, total));
    EXPECT_EQ(calls.back(), std::pair(total, total));
    EXPECT_TRUE(std::ranges::is_sorted(calls));
    calls.clear();
  };
  const Client client = Client::Create({.address = address_, .on_progress = note}).value();
  const std::string file = folder_ + "/w.safetensors";
  Train(*Tracker::Create(source_, Options()).value(), 1);

  const Snapshot streamed = client.GetSnapshot("model", {.step = 1}).value();
  expect_stage(kElements * sizeof(float));
  ASSERT_TRUE(IsOk(streamed.Save(file, note)));
  expect_stage(std::filesystem::file_size(file));
  ASSERT_TRUE(IsOk(client.Import("copy", file, {.schedule = {Constant{0.5}}})));
  expect_stage(kElements * sizeof(float));
}

TEST_F(CppClient, CastsSavesAndDeletes) {
  source_->Fill(1e6);
  ASSERT_TRUE(IsOk(Tracker::Create(source_, Options())));
  const Client client = MakeClient();
  EXPECT_TRUE(Fails(client.GetSnapshot("model", {{.dtype = Dtype::kFloat16}}),
                    absl::StatusCode::kInvalidArgument, "tensor \"w\": a value overflows float16"));
  const Snapshot wide = client.GetSnapshot("model", {{.dtype = Dtype::kFloat64}}).value();
  ASSERT_TRUE(IsOk(client.Delete("model")));
  EXPECT_TRUE(client.Models().value().empty());
  EXPECT_EQ(reinterpret_cast<const double*>(wide.Find("w")->data)[kElements - 1], 1e6);
  ASSERT_TRUE(IsOk(wide.Save(folder_ + "/w.safetensors")));
  EXPECT_GT(std::filesystem::file_size(folder_ + "/w.safetensors"), kElements * sizeof(double));
}

TEST_F(CppClient, AddsDeltasToTheLastWeightsAndRefusesARowOutOfRange) {
  TrackerOptions options = Options();
  options.transport = Transport::kDelta;
  const auto tracker = Tracker::Create(source_, options).value();
  Train(*tracker, 1);
  const std::vector<float> ones(kElements, 1);
  const TensorDelta beyond{"w", Dtype::kFloat32, {1}, ones.data(), std::vector{kElements}};
  for (int step = 2; step <= 4; ++step) {
    EXPECT_TRUE(absl::IsInvalidArgument(tracker->PushDelta({beyond}, {})));
    ASSERT_TRUE(IsOk(tracker->PushDelta({{"w", Dtype::kFloat32, {kElements}, ones.data()}}, {})));
  }
  EXPECT_EQ(ValueOf(MakeClient().GetSnapshot("model", {.step = 4}).value()), RampAverage(4));
}

}  // namespace
}  // namespace ema
