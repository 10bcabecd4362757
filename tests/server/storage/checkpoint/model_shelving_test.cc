// What may happen to a model while it is being shelved.

#include <utility>

#include "server/storage/checkpoint/model_checkpoints.h"
#include "server/storage/files/version_folder.h"
#include "tests/support/cpp/expect_status.h"
#include "tests/support/cpp/faulty_disk.h"

namespace ema {
namespace {

class Shelving : public testing::Test {
 protected:
  void SetUp() override { LeaveRun(); }

  // One that is over and durable.
  void LeaveRun() {
    Registration run = run_;
    run.if_exists = IfExists::kReplace;
    const Placement placement = std::get<Placement>(registry_.Admit(run).value());
    Upload upload = Upload::Begin(placement, run).value();
    ASSERT_TRUE(IsOk(upload.Read(std::string(sizeof(float), '\0'))));
    const Registered registered =
        registry_.Install(run, placement, std::move(upload).Finish().value()).value();
    ASSERT_TRUE(IsOk(Find()->run().Finish(registered.tracker_id, false, {})));
    ASSERT_TRUE(IsOk(checkpoints_->Save(nullptr).status()));
  }

  std::shared_ptr<Model> Find() const { return registry_.Find(run_.name).value(); }

  const Registration run_{.name = "net",
                          .tracks = {{"default", {Constant{0.5}}}},
                          .manifest = {{.name = "w", .shape = {1}}},
                          .if_exists = IfExists::kResume};
  Devices devices_{"cpu", 1, nullptr};
  Registry registry_{devices_};
  FaultyDisk disk_;
  ModelCheckpoints::Shared shared_{registry_, {.folder = "/state"}, {disk_, "/state"}};
  const std::shared_ptr<ModelCheckpoints> checkpoints_ = shared_.Of(run_.name);
};

TEST_F(Shelving, WaitsUntilNobodyElseHasTheModel) {
  std::shared_ptr<Model> in_use = Find();
  EXPECT_FALSE(checkpoints_->Shelve());
  EXPECT_FALSE(Find()->is_shelved());
  in_use.reset();
  while (!checkpoints_->Shelve()) {  // The registry's own thread may have it for a moment.
  }
  EXPECT_TRUE(Find()->is_shelved());
}

TEST_F(Shelving, LeavesARunThatIsResumedMeanwhile) {
  bool resumed = false;
  disk_.before_call = [&] {
    return std::exchange(resumed, true) ? absl::OkStatus() : registry_.Admit(run_).status();
  };
  checkpoints_->Shelve();
  EXPECT_TRUE(Find()->run().is_training());
  EXPECT_FALSE(Find()->is_shelved());
}

TEST_F(Shelving, MarksAReplacedRunThatHasThePathOfOneThatWasErased) {
  const std::string mark = VersionPath(shared_.state.PathOf(run_.name), 1, 0) + "/replaced";
  LeaveRun();
  ASSERT_TRUE(IsOk(disk_.Open(mark).status()));
  ASSERT_TRUE(IsOk(checkpoints_->Delete(/*checkpoints=*/true)));
  LeaveRun();
  ASSERT_FALSE(disk_.Open(mark).ok());
  LeaveRun();
  EXPECT_TRUE(IsOk(disk_.Open(mark).status()));
}

}  // namespace
}  // namespace ema
