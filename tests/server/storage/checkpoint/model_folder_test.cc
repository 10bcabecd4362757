// The fault sweep: one name's whole life, with every call failed and the power cut at every call.

#include "server/storage/checkpoint/model_folder.h"

#include <fnmatch.h>

#include <algorithm>
#include <random>
#include <set>

#include "absl/strings/str_join.h"
#include "tests/support/cpp/expect_status.h"
#include "tests/support/cpp/faulty_disk.h"

namespace ema {
namespace {

constexpr const char* kState = "/home/state";
constexpr const char* kName = "net";
constexpr const char* kNothing = "nothing";
constexpr size_t kTracks = 2;
constexpr int64_t kElements = 24;
const std::atomic<bool> kNoCancel = false;

HostDevice& Host() {
  static HostDevice host(1);
  return host;
}

CheckpointManifest ManifestAt(const std::string& run, int64_t step) {
  return {{.name = kName,
           .tracks = {{"fast", {Constant{0.5}}}, {"slow", {Constant{0.9}}}},
           .manifest = {{"weight", Dtype::kFloat32, {kElements}},
                        {"frozen", Dtype::kFloat32, {kElements}, Rule::kOnce}},
           .device = "cpu",
           .saved = SavedProgress{step, 0, {{step}, {step}}},
           .recovery = RunIdentity{run, 1, 1}}};
}

// The values say which run, step and track they are of.
float ValueOf(const CheckpointManifest& manifest, size_t track, size_t tensor) {
  const int64_t run = 1000 * manifest.run.recovery->run_id[0];
  return static_cast<float>(tensor == 1 ? run : run + 10 * manifest.step() + track + 1);
}

std::span<float> Values(const Version& version, size_t track, size_t tensor) {
  return {reinterpret_cast<float*>(version.DataOf(track, tensor)), kElements};
}

std::string Describe(const CheckpointManifest& manifest) {
  return absl::StrCat(manifest.run.recovery->run_id, manifest.step(), " ",
                      RunStateName(manifest.state));
}

// What a daemon that starts on this disk would serve.
std::string Restored(FileSystem& disk) {
  StateFolder state(disk, kState);
  ThreadPool one_thread(1);
  std::vector<std::string> damage;
  const auto loaded = ModelFolder(state, state.PathOf(kName), {}).Load(Host(), one_thread, damage);
  if (!damage.empty()) return damage.front();
  if (!loaded.ok()) return std::string(loaded.status().message());
  if (!loaded->has_value()) return kNothing;
  const auto& [checkpoint, version] = **loaded;
  for (size_t track = 0; track < kTracks; ++track) {
    for (size_t tensor = 0; tensor < 2; ++tensor) {
      const float expected = ValueOf(checkpoint.manifest, track, tensor);
      if (std::ranges::count(Values(version, track, tensor), expected) != kElements) return "wrong";
    }
  }
  return Describe(checkpoint.manifest);
}

// A daemon's use of one name, which knows at every instant what a restore may give.
class Life {
 public:
  explicit Life(Retention retention = {2}) : folder_(state_, state_.PathOf(kName), retention) {}

  // `after_each` is called between the operations.
  void Live(const std::function<void()>& after_each) {
    after_each_ = after_each;
    for (int64_t step = 1; step <= 4; ++step) Write("a", step);
    Finish();
    Write("b", 2);  // A later run, at an earlier step.
    Change(kNothing, [&] { return folder_.MarkDeleted().status(); });
    Write("c", 1);
    Change(kNothing, [&] { return folder_.Erase().status(); });
    Write("d", 1);
  }

  void Write(const std::string& run, int64_t step) {
    const CheckpointManifest manifest = ManifestAt(run, step);
    std::shared_ptr<const Buffer>& constants = constants_[run];
    const Version version =
        AllocateVersion(Host(), Layout(manifest.run.manifest, Dtype::kFloat32), kTracks, constants)
            .value();
    constants = version.constants;
    for (size_t track = 0; track < kTracks; ++track) {
      for (size_t tensor = 0; tensor < 2; ++tensor) {
        std::ranges::fill(Values(version, track, tensor), ValueOf(manifest, track, tensor));
      }
    }
    Change(Describe(manifest), [&] {
      last_ = folder_.Write(manifest, version, kNoCancel);
      return last_.status();
    });
    if (last_.ok()) folder_.Rotate().IgnoreError();
    after_each_();
  }

  // Cuts the power in several ways, and notes each restore that is neither the old nor the new.
  void CheckPowerCuts() {
    const std::function<bool()> none = [] { return false; };
    const std::function<bool()> all = [] { return true; };
    const std::function<bool()> some = [&] { return random_() % 2 == 0; };
    for (const auto* survives : {&none, &all, &some, &some}) {
      const std::string restored = Restored(*disk.AfterPowerCut(*survives));
      if (allowed.contains(restored)) continue;
      violations.push_back(absl::StrCat(restored, " instead of ", absl::StrJoin(allowed, " or ")));
    }
  }

  std::string Listing() {
    const std::vector<std::string> names = disk.List(state_.PathOf(kName)).value();
    return absl::StrJoin(names, " ");
  }

  FaultyDisk disk;
  std::set<std::string> allowed = {kNothing};
  std::vector<std::string> violations;
  int failures = 0;

 private:
  void Finish() {
    if (!last_.ok()) return;
    last_->manifest.state = RunState::kFinished;
    Change(Describe(last_->manifest), [&] { return folder_.Amend(*last_); });
  }

  // While it is under way, or after it has failed, either state will do. After that, only the new.
  void Change(const std::string& state, const std::function<absl::Status()>& operation) {
    allowed.insert(state);
    if (operation().ok()) {
      allowed = {state};
    } else {
      ++failures;
    }
    after_each_();
  }

  StateFolder state_{disk, kState};
  std::function<void()> after_each_ = [] {};
  std::map<std::string, std::shared_ptr<const Buffer>> constants_;
  absl::StatusOr<Checkpoint> last_;
  std::mt19937 random_{5};
  ModelFolder folder_;
};

// Stops checking at the first violation.
std::vector<std::string> CutPowerAtEveryCall(Life& life) {
  const auto check = [&] {
    if (life.violations.empty()) life.CheckPowerCuts();
  };
  life.disk.before_call = [&] {
    check();
    return absl::OkStatus();
  };
  life.Live(check);
  EXPECT_EQ(life.failures, 0);
  return life.violations;
}

TEST(FaultSweep, APowerCutAtAnyCallLeavesTheOldStateOrTheNew) {
  Life life;
  EXPECT_EQ(CutPowerAtEveryCall(life), std::vector<std::string>());
}

TEST(FaultSweep, ItFailsWhenAnyKindOfSyncIsLeftOut) {
  for (const char* paths :
       {"/home", kState, "*/models", "*/net-????????????????????????????????", "*-step-?.partial",
        "*-step-?", "*/track-1.*", "*/constants.*", "*/manifest.json", "*.json.partial"}) {
    Life life;
    life.disk.skips_sync = [&](const std::string& path) {
      return fnmatch(paths, path.c_str(), 0) == 0;
    };
    EXPECT_FALSE(CutPowerAtEveryCall(life).empty()) << paths;
  }
}

TEST(FaultSweep, AFailureOfAnyCallLeavesTheOldStateOrTheNewAndTheNextCheckpointWorks) {
  int failing = 0;
  for (bool reached = true; reached; ++failing) {
    Life life;
    int calls = 0;
    int checks = 0;
    life.disk.before_call = [&] {
      return calls++ == failing ? absl::InternalError("injected") : absl::OkStatus();
    };
    life.Live([&] {
      if (calls > failing && checks++ < 3) life.CheckPowerCuts();
    });
    reached = calls > failing;
    life.disk.before_call = [] { return absl::OkStatus(); };
    life.Write("d", 2);
    life.CheckPowerCuts();
    ASSERT_EQ(life.violations, std::vector<std::string>()) << "call " << failing;
    ASSERT_LE(life.failures, 1) << "call " << failing;
    ASSERT_EQ(life.allowed, std::set<std::string>{"d2 running"}) << "call " << failing;
  }
  EXPECT_GT(failing, 150);
  RecordProperty("calls", failing - 1);
}

TEST(FaultSweep, AFailureOfAnyCallOfARestoreServesNoOlderStateAndSetsNothingAside) {
  Life life;
  life.Write("a", 1);
  life.Write("a", 2);
  for (int failing = 0, calls = 1; calls >= failing; ++failing) {
    calls = 0;
    life.disk.before_call = [&] {
      return calls++ == failing ? absl::InternalError("injected") : absl::OkStatus();
    };
    const std::string restored = Restored(life.disk);
    EXPECT_TRUE(restored == "a2 running" || restored.ends_with("injected")) << restored;
  }
  life.disk.before_call = [] { return absl::OkStatus(); };
  EXPECT_EQ(life.Listing(), "00000001-step-1 00000002-step-2");
}

TEST(Rotation, EachEarlierRunKeepsItsLastCheckpointUnlessItNeverTookAStep) {
  for (const int runs : {0, 1}) {
    Life life({2, runs});
    for (const char* run : {"a", "b"}) {
      life.Write(run, 7);
      life.Write(run, 8);
    }
    life.Write("c", 0);
    for (int64_t step = 1; step <= 3; ++step) life.Write("d", step);
    EXPECT_EQ(life.Listing(), absl::StrCat(runs == 0 ? "00000002-step-8 " : "",
                                           "00000004-step-8 00000007-step-2 00000008-step-3"));
  }
}

TEST(Rotation, WhatWasNotRestoredIsKeptByEveryLaterDaemon) {
  Life life;
  life.Write("a", 1);
  life.Write("a", 2);
  StateFolder state(life.disk, kState);
  const Version version =
      AllocateVersion(Host(), Layout(ManifestAt("b", 1).run.manifest, Dtype::kFloat32), kTracks)
          .value();
  ASSERT_TRUE(IsOk(
      ModelFolder(state, state.PathOf(kName), {}).Write(ManifestAt("b", 1), version, kNoCancel)));
  for (int64_t step = 2; step <= 4; ++step) life.Write("b", step);
  EXPECT_EQ(life.Listing(), "00000001-step-1 00000002-step-2 00000005-step-3 00000006-step-4");
}

TEST(CheckpointManifest, EveryFlippedBitAndEveryCutIsNoticed) {
  CheckpointManifest manifest = ManifestAt("a", 1);
  manifest.tracks = {{200, 1}, {200, 2}};
  const std::string text = ManifestText(manifest).value();
  ASSERT_TRUE(IsOk(ParseManifest(text)));
  for (size_t i = 0; i < text.size(); ++i) {
    std::string flipped = text;
    flipped[i] ^= static_cast<char>(1 << (i % 8));
    const absl::Status status = ParseManifest(flipped).status();
    EXPECT_TRUE(absl::IsDataLoss(status) || absl::IsUnimplemented(status)) << i;
    EXPECT_TRUE(absl::IsDataLoss(ParseManifest(text.substr(0, i)).status())) << i;
  }
}

}  // namespace
}  // namespace ema
