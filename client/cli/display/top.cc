#include "client/cli/display/top.h"

#include <unistd.h>

#include <algorithm>
#include <iostream>
#include <nlohmann/json.hpp>
#include <numeric>
#include <thread>
#include <utility>

#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "client/cli/display/rates.h"
#include "client/cli/display/table.h"
#include "client/cli/display/terminal.h"
#include "client/cpp/connection/patience.h"
#include "common/base/status.h"
#include "common/base/stopwatch.h"
#include "common/base/text.h"
#include "common/base/units.h"

namespace ema {
namespace {

using Json = nlohmann::ordered_json;
using Check = std::function<absl::Status()>;

// The live view would sooner say that the daemon is hung than show old numbers.
constexpr double kLiveTimeoutSeconds = 3;

struct Report {
  std::vector<ModelStats> models;
  std::vector<Rates> rates;
};

class Sampler {
 public:
  // Only this may start a daemon, or a view that was left open would undo `emactl stop`.
  static absl::StatusOr<Sampler> Create(ClientOptions options) {
    EMA_ASSIGN_OR_RETURN(const Client first, Client::Create(options));
    EMA_RETURN_IF_ERROR(first.Reach());
    options.autostart = false;
    EMA_ASSIGN_OR_RETURN(Client client, Client::Create(std::move(options)));
    return Sampler(std::move(client));
  }

  const std::string& address() const { return client_.address(); }

  absl::StatusOr<Report> Next() {
    absl::StatusOr<std::vector<ModelStats>> models = client_.Stats();
    if (!models.ok()) {
      meter_ = {};
      return models.status();
    }
    return Report{*models, meter_.Measure(*models, time_.Seconds())};
  }

 private:
  explicit Sampler(Client client) : client_(std::move(client)) {}

  Client client_;
  RateMeter meter_;
  Stopwatch time_;
};

std::string Cell(std::optional<double> value, double scale, int decimals, const char* unit) {
  return value ? absl::StrFormat("%.*f%s", decimals, *value * scale, unit) : "-";
}

std::string TextOf(const Report& report) {
  if (report.models.empty()) return "no models\n";
  std::vector<std::vector<std::string>> rows = {
      {"MODEL", "STATE", "STEP", "STEPS/S", "WAIT", "MEMORY", "DECAY", "DISTANCE", "TRACK"}};
  std::vector<std::vector<std::string>> trouble;
  // Those that are going on come first, so that a long history does not push them off the screen.
  std::vector<size_t> order(report.models.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t i) {
    return std::pair(report.models[i].state != RunState::kRunning, i);
  });
  for (const size_t i : order) {
    const ModelStats& model = report.models[i];
    trouble.push_back(TroubleOf(model));
    const Rates& rates = report.rates[i];
    std::vector<std::string> row = {model.name,
                                    RunStateName(model.state),
                                    absl::StrCat(model.step),
                                    Cell(rates.steps_per_second, 1, 2, ""),
                                    Cell(rates.wait_fraction, 100, 1, "%"),
                                    BytesText(model.bytes_held)};
    for (const TrackStats& track : model.tracks) {
      rows.push_back(std::exchange(row, std::vector<std::string>(row.size())));
      rows.back().insert(rows.back().end(), {absl::StrFormat("%.8g", track.decay),
                                             absl::StrFormat("%.3g", track.distance), track.name});
    }
    trouble.resize(rows.size() - 1);
  }
  return ColumnsWithTrouble(rows, trouble);
}

std::string JsonOf(const Report& report) {
  const auto number = [](std::optional<double> value) { return value ? Json(*value) : Json(); };
  Json models = Json::parse(StatsJson(report.models));
  for (size_t i = 0; i < report.rates.size(); ++i) {
    models[i]["steps_per_second"] = number(report.rates[i].steps_per_second);
    models[i]["wait_fraction"] = number(report.rates[i].wait_fraction);
    models[i]["wait_seconds_per_step"] = number(report.rates[i].wait_seconds_per_step);
    models[i]["trouble"] = TroubleOf(report.models[i]);
  }
  return models.dump(-1, ' ', /*ensure_ascii=*/true) + "\n";
}

absl::Status Pause(double seconds, const Check& check) {
  for (const Stopwatch time; time.Seconds() < seconds;) {
    EMA_RETURN_IF_ERROR(check());
    std::this_thread::sleep_for(std::min<std::chrono::duration<double>>(
        kWaitSlice, std::chrono::duration<double>(seconds - time.Seconds())));
  }
  return absl::OkStatus();
}

absl::Status ShowLive(ClientOptions options, double interval) {
  std::optional<Screen> screen;
  options.timeout = std::min(options.timeout, kLiveTimeoutSeconds);
  options.check_interrupt = [&] { return screen ? screen->Attend() : CheckStop(); };
  EMA_ASSIGN_OR_RETURN(Sampler sampler, Sampler::Create(options));
  while (true) {
    const absl::StatusOr<Report> report = sampler.Next();
    if (!report.ok() && !absl::IsUnavailable(report.status())) return report.status();
    if (!screen) screen.emplace();  // Only now, so that a warning about the release stays in sight.
    screen->Show(absl::StrCat(
        Printable(sampler.address()), ", every ", interval, " s; q quits\n\n",
        report.ok()
            ? TextOf(*report)
            : "waiting for the daemon\n" +
                  absl::StrReplaceAll(Printable(report.status().message()), {{"; ", "\n"}})));
    EMA_RETURN_IF_ERROR(Pause(interval, options.check_interrupt));
  }
}

absl::Status PrintReports(ClientOptions options, double interval, int64_t count, bool json) {
  options.check_interrupt = CheckStop;
  EMA_ASSIGN_OR_RETURN(Sampler sampler, Sampler::Create(options));
  EMA_RETURN_IF_ERROR(sampler.Next().status());  // A rate takes two samples.
  bool away = false;
  for (int64_t done = 1;; ++done) {
    EMA_RETURN_IF_ERROR(Pause(interval, CheckStop));
    const absl::StatusOr<Report> report = sampler.Next();
    if (report.ok()) {
      std::cout << (json ? JsonOf(*report) : (done > 1 ? "\n" : "") + TextOf(*report));
      if (!std::cout.flush()) return ErrnoError("cannot write the report");
    }
    if (done == count || !(report.ok() || absl::IsUnavailable(report.status()))) {
      return report.status();
    }
    if (!std::exchange(away, !report.ok()) && away) {
      std::cerr << "emactl: warning: " << Printable(report.status().message()) << '\n';
    }
  }
}

}  // namespace

absl::Status Top(ClientOptions client, const TopOptions& options, bool json) {
  CatchStopSignals();
  const bool live = !json && !options.count && IsTerminal(STDOUT_FILENO);
  const absl::Status status =
      live ? ShowLive(std::move(client), options.interval)
           : PrintReports(std::move(client), options.interval, options.count.value_or(1), json);
  return absl::IsCancelled(status) ? absl::OkStatus() : status;
}

}  // namespace ema
