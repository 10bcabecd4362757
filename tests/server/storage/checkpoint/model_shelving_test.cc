// What may happen to a model while it is being shelved.

#include <utility>

#include "server/storage/checkpoint/model_checkpoints.h"
#include "tests/support/cpp/expect_status.h"
#include "tests/support/cpp/faulty_disk.h"

namespace ema {
namespace {

class Shelving : public testing::Test {
 protected:
  // A run that is over and durable.
  void SetUp() override {
    const Placement placement = std::get<Placement>(registry_.Admit(run_).value());
    Upload upload = Upload::Begin(placement, run_).value();
    ASSERT_TRUE(IsOk(upload.Read(std::string(sizeof(float), '\0'))));
    const Registered registered =
        registry_.Install(run_, placement, std::move(upload).Finish().value()).value();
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

}  // namespace
}  // namespace ema
