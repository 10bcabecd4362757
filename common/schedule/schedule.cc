#include "common/schedule/schedule.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <set>

#include "absl/strings/str_join.h"
#include "common/base/status.h"
#include "common/tensor/tensor.h"

namespace ema {
namespace {

// The peak of sqrt(g+1) / ((g+2) * sqrt(g+3)), rounded down.
constexpr double kMaxSigmaRel = 0.30028;
// Narrower profiles all equal the last weights, and their exponent loses its digits.
constexpr double kMinSigmaRel = 1e-9;

std::string Argument(absl::string_view name, double value) {
  return absl::StrCat(name, "=", NumberText(value));
}

absl::Status CheckDecay(absl::string_view name, double value) {
  if (value >= 0 && value <= 1) return absl::OkStatus();
  return InvalidError(name, " must be between 0 and 1, not ", NumberText(value));
}

absl::Status CheckPositive(absl::string_view name, double value) {
  if (value > 0 && std::isfinite(value)) return absl::OkStatus();
  return InvalidError(name, " must be a finite number above 0, not ", NumberText(value));
}

absl::Status Check(const Constant& curve) { return CheckDecay("decay", curve.decay); }

absl::Status Check(const Ramp& curve) { return CheckDecay("decay", curve.decay); }

absl::Status Check(const InversePower& curve) {
  EMA_RETURN_IF_ERROR(CheckDecay("decay", curve.decay));
  EMA_RETURN_IF_ERROR(CheckDecay("min_decay", curve.min_decay));
  if (curve.min_decay > curve.decay) {
    return InvalidError("min_decay ", NumberText(curve.min_decay), " is above decay ",
                        NumberText(curve.decay));
  }
  EMA_RETURN_IF_ERROR(CheckPositive("inv_gamma", curve.inv_gamma));
  return CheckPositive("power", curve.power);
}

absl::Status Check(const HalfLife& curve) {
  if (curve.steps.has_value() == curve.samples.has_value()) {
    return InvalidError("HalfLife takes exactly one of steps and samples");
  }
  if (curve.steps) EMA_RETURN_IF_ERROR(CheckPositive("steps", *curve.steps));
  if (curve.samples) EMA_RETURN_IF_ERROR(CheckPositive("samples", *curve.samples));
  return curve.rampup ? CheckPositive("rampup", *curve.rampup) : absl::OkStatus();
}

absl::Status Check(const ExponentialWarmup& curve) {
  EMA_RETURN_IF_ERROR(CheckDecay("decay", curve.decay));
  return CheckPositive("tau", curve.tau);
}

absl::Status Check(const Cosine& curve) {
  EMA_RETURN_IF_ERROR(CheckDecay("base", curve.base));
  return CheckPositive("total_steps", static_cast<double>(curve.total_steps));
}

absl::Status Check(const Uniform& /*curve*/) { return absl::OkStatus(); }

absl::Status Check(const PowerFunction& curve) {
  if (curve.sigma_rel >= kMinSigmaRel && curve.sigma_rel <= kMaxSigmaRel) return absl::OkStatus();
  return InvalidError("sigma_rel must be between ", kMinSigmaRel, " and ", kMaxSigmaRel, ", not ",
                      NumberText(curve.sigma_rel));
}

// A curve's name, then its arguments.
using Words = std::vector<std::string>;

Words Describe(const Constant& curve) {
  Words words = {"Constant", Argument("decay", curve.decay)};
  if (curve.debias) words.emplace_back("debias=True");
  return words;
}

Words Describe(const Ramp& curve) { return {"Ramp", Argument("decay", curve.decay)}; }

Words Describe(const InversePower& curve) {
  return {"InversePower", Argument("decay", curve.decay), Argument("inv_gamma", curve.inv_gamma),
          Argument("power", curve.power), Argument("min_decay", curve.min_decay)};
}

Words Describe(const HalfLife& curve) {
  Words words = {"HalfLife"};
  if (curve.steps) words.push_back(Argument("steps", *curve.steps));
  if (curve.samples) words.push_back(Argument("samples", *curve.samples));
  if (curve.rampup) words.push_back(Argument("rampup", *curve.rampup));
  return words;
}

Words Describe(const ExponentialWarmup& curve) {
  return {"ExponentialWarmup", Argument("decay", curve.decay), Argument("tau", curve.tau)};
}

Words Describe(const Cosine& curve) {
  return {"Cosine", Argument("base", curve.base), absl::StrCat("total_steps=", curve.total_steps)};
}

Words Describe(const Uniform& /*curve*/) { return {"Uniform"}; }

Words Describe(const PowerFunction& curve) {
  return {"PowerFunction", Argument("sigma_rel", curve.sigma_rel)};
}

absl::Status CheckSamples(const TrackSpec& track, int64_t last_step, int64_t last_samples,
                          int64_t samples) {
  const bool given = samples > last_samples;
  const auto* half_life = std::get_if<HalfLife>(&track.schedule.curve);
  if (half_life != nullptr && half_life->samples && !given) {
    return InvalidError("track ", Quoted(track.name),
                        " has a half-life in samples, so every push needs samples above 0");
  }
  if (std::holds_alternative<PowerFunction>(track.schedule.curve) && last_step > 0 &&
      given != (last_samples > 0)) {
    return InvalidError("track ", Quoted(track.name),
                        " is a PowerFunction, so give samples with every push or with none");
  }
  return absl::OkStatus();
}

absl::Status CheckArchiving(const Schedule& schedule, const Archiving& archive) {
  if (!std::holds_alternative<PowerFunction>(schedule.curve)) {
    return InvalidError("only a PowerFunction can be archived");
  }
  if (archive.every < 1)
    return InvalidError("archive_every must be 1 or more, not ", archive.every);
  if (!IsFloat(archive.dtype)) {
    return InvalidError("an archive's dtype must be a real float, not ", DtypeName(archive.dtype));
  }
  if (archive.budget_bytes >= 0) return absl::OkStatus();
  return InvalidError("an archive's budget cannot be ", archive.budget_bytes, " bytes");
}

absl::Status CheckArchivedAlike(const std::vector<TrackSpec>& tracks) {
  const Schedule* first = ArchivedSchedule(tracks);
  std::set<double> widths;
  for (const auto& [name, schedule] : tracks) {
    if (!schedule.archive) continue;
    if (schedule.archive != first->archive || schedule.start != first->start ||
        schedule.every != first->every) {
      return InvalidError("a model has one archive, and track ", Quoted(name),
                          " differs from an earlier archived one in more than its sigma_rel");
    }
    const double width = std::get<PowerFunction>(schedule.curve).sigma_rel;
    if (!widths.insert(width).second) {
      return InvalidError("sigma_rel ", NumberText(width), " is archived twice");
    }
  }
  return absl::OkStatus();
}

}  // namespace

std::string NumberText(double value) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), value).ptr};
}

std::vector<TrackSpec> PostHoc::Tracks() const {
  std::vector<TrackSpec> tracks;
  tracks.reserve(sigma_rels.size());
  for (const double width : sigma_rels) {
    tracks.push_back({NumberText(width), {PowerFunction{width}, start, every, archive}});
  }
  return tracks;
}

const Schedule* ArchivedSchedule(const std::vector<TrackSpec>& tracks) {
  for (const TrackSpec& track : tracks) {
    if (track.schedule.archive) return &track.schedule;
  }
  return nullptr;
}

std::string ScheduleText(const Schedule& schedule) {
  Words words = std::visit([](const auto& curve) { return Describe(curve); }, schedule.curve);
  if (schedule.start != 0) words.push_back(absl::StrCat("start=", schedule.start));
  if (schedule.every != 1) words.push_back(absl::StrCat("every=", schedule.every));
  return absl::StrCat(words[0], "(", absl::StrJoin(words.begin() + 1, words.end(), ", "), ")");
}

absl::Status ValidateSchedule(const Schedule& schedule) {
  if (schedule.start < 0) return InvalidError("start must be 0 or more, not ", schedule.start);
  if (schedule.every < 1) return InvalidError("every must be 1 or more, not ", schedule.every);
  if (schedule.archive) EMA_RETURN_IF_ERROR(CheckArchiving(schedule, *schedule.archive));
  return std::visit([](const auto& curve) { return Check(curve); }, schedule.curve);
}

absl::Status ValidateTracks(const std::vector<TrackSpec>& tracks) {
  if (tracks.empty() || tracks.size() > kMaxTracks) {
    return InvalidError("a model takes 1 to ", kMaxTracks, " tracks, not ", tracks.size());
  }
  std::set<std::string> seen;
  for (const TrackSpec& track : tracks) {
    EMA_RETURN_IF_ERROR(ValidateName("track", track.name));
    const std::string context = absl::StrCat("track ", Quoted(track.name));
    if (!seen.insert(track.name).second) return InvalidError(context, " is listed twice");
    EMA_RETURN_IF_ERROR(WithContext(ValidateSchedule(track.schedule), context));
  }
  return CheckArchivedAlike(tracks);
}

absl::Status ValidatePush(const std::vector<TrackSpec>& tracks, const DecayOverrides& decays,
                          int64_t last_step, int64_t last_samples, int64_t samples) {
  for (const auto& entry : decays) {
    if (std::none_of(tracks.begin(), tracks.end(),
                     [&](const TrackSpec& track) { return track.name == entry.first; })) {
      return absl::NotFoundError(absl::StrCat("a decay is given for track ", Quoted(entry.first),
                                              ", but the tracks are ", TrackNamesText(tracks)));
    }
    EMA_RETURN_IF_ERROR(CheckDecay("decay", entry.second));
  }
  if (samples < last_samples) {
    return InvalidError("the run's samples fell from ", last_samples, " to ", samples);
  }
  for (const TrackSpec& track : tracks) {
    if (!decays.contains(track.name)) {
      EMA_RETURN_IF_ERROR(CheckSamples(track, last_step, last_samples, samples));
    } else if (track.schedule.archive) {
      return InvalidError("track ", Quoted(track.name),
                          " is archived, and another decay would make every synthesis wrong");
    }
  }
  return absl::OkStatus();
}

std::string TrackNamesText(const std::vector<TrackSpec>& tracks) {
  return absl::StrJoin(tracks, ", ", [](std::string* out, const TrackSpec& track) {
    absl::StrAppend(out, Quoted(track.name));
  });
}

absl::StatusOr<size_t> FindTrack(const std::vector<TrackSpec>& tracks, const std::string& name) {
  for (size_t i = 0; i < tracks.size(); ++i) {
    if (name.empty() || tracks[i].name == name) return i;
  }
  return absl::NotFoundError(absl::StrCat("there is no track ", Quoted(name), "; the tracks are ",
                                          TrackNamesText(tracks)));
}

}  // namespace ema
