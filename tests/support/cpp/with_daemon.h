#ifndef EMA_TESTS_SUPPORT_CPP_WITH_DAEMON_H_
#define EMA_TESTS_SUPPORT_CPP_WITH_DAEMON_H_

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <csignal>
#include <filesystem>
#include <string>
#include <thread>
#include <vector>

#include "ema/tracker.h"
#include "tests/support/cpp/expect_status.h"

namespace ema {

// Gives each test a real daemon, which must stop cleanly. Under a sanitizer, that means no report.
class WithDaemon : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_NE(mkdtemp(folder_.data()), nullptr);
    address_ = "unix:" + folder_ + "/emad.sock";
    StartDaemon();
  }

  void StartDaemon() {
    const std::array<const char*, 8> words = {EMAD_PROGRAM,  "--listen",      address_.c_str(),
                                              "--state-dir", folder_.c_str(), "--log-level",
                                              "error",       nullptr};
    ASSERT_EQ(posix_spawn(&daemon_, EMAD_PROGRAM, nullptr, nullptr,
                          const_cast<char* const*>(words.data()), environ),
              0);
    // Until it serves, SIGTERM would kill it instead of stopping it.
    while (!MakeClient().Health().ok()) {
      ASSERT_EQ(waitpid(daemon_, nullptr, WNOHANG), 0);
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
  }

  void TearDown() override {
    if (daemon_ > 0) {
      kill(daemon_, SIGCONT);
      kill(daemon_, SIGTERM);
      int status = -1;
      waitpid(daemon_, &status, 0);
      EXPECT_EQ(status, 0);
    }
    std::filesystem::remove_all(folder_);
  }

  // One track at decay 0.5. Warnings go to `warnings_`.
  TrackerOptions Options(const std::string& name = "model") {
    return {.name = name,
            .tracks = {{"default", {Constant{0.5}}}},
            .client = {address_},
            .on_notice = [this](const Notice& notice) {
              if (notice.kind == Notice::Kind::kWarning) warnings_.push_back(notice.text);
            }};
  }

  Client MakeClient() const { return Client::Create({address_}).value(); }

  std::string folder_ = "/tmp/ema-test-XXXXXX";
  std::string address_;
  pid_t daemon_ = 0;
  std::vector<std::string> warnings_;
};

}  // namespace ema

#endif  // EMA_TESTS_SUPPORT_CPP_WITH_DAEMON_H_
