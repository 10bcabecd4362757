#include "server/storage/archive/synthesis.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/base/status.h"

namespace ema {
namespace {

constexpr size_t kMostWidths = 64;
constexpr double kLargestQuietError = 0.05;

// As in "100 to 900 every 100, 950". Of a long list, the middle is left out.
std::string StepsText(const ArchiveEntries& entries) {
  constexpr size_t kMostWords = 24;
  std::vector<std::string> words;
  for (size_t first = 0; first < entries.size();) {
    const auto gap = [&](size_t i) { return entries[i + 1]->step() - entries[i]->step(); };
    size_t last = first;
    while (last + 1 < entries.size() && gap(last) == gap(first)) ++last;
    if (last < first + 3) last = first;
    words.push_back(absl::StrCat(entries[first]->step()));
    if (last > first) {
      absl::StrAppend(&words.back(), " to ", entries[last]->step(), " every ", gap(first));
    }
    first = last + 1;
  }
  if (words.size() > kMostWords) {
    *words.erase(words.begin() + kMostWords / 2, words.end() - kMostWords / 2) = "...";
  }
  return words.empty() ? "none" : absl::StrJoin(words, ", ");
}

// Constants that are shared with the present version cost nothing, and all stay.
Layout LayoutFor(const Layout& all, const std::vector<std::string>& globs, bool shares_constants) {
  Manifest tensors = all.manifest;
  std::erase_if(tensors, [&](const TensorSpec& tensor) {
    if (globs.empty() || (shares_constants && tensor.rule == Rule::kOnce)) return false;
    return std::ranges::none_of(tensor.names(),
                                [&](const std::string& name) { return MatchesAny(globs, name); });
  });
  Layout layout(std::move(tensors), all.shadow);
  // They stay where they are, which in a checkpoint's file is not where a new buffer has them.
  for (size_t from = 0, to = 0; shares_constants && from < all.manifest.size(); ++from) {
    if (all.manifest[from].rule != Rule::kOnce) continue;
    while (layout.manifest[to].rule != Rule::kOnce) ++to;
    layout.offsets[to++] = all.offsets[from];
  }
  return layout;
}

Synthesized::Quality Judge(double sigma_rel, double error, size_t entries) {
  if (error <= kLargestQuietError) return {error};
  return {error,
          {absl::StrFormat("the archive is too sparse for sigma_rel %s: from %d earlier entries, "
                           "its profile is off by %.0f%%. Ask for a width nearer to the tracks', "
                           "or next time keep more, with a lower archive_every and no tight budget",
                           NumberText(sigma_rel), entries, 100 * error)}};
}

}  // namespace

absl::Status SynthesisRequest::Validate() const {
  if (sigma_rels.empty() || sigma_rels.size() > kMostWidths) {
    return InvalidError("a synthesis takes 1 to ", kMostWidths, " widths, not ", sigma_rels.size());
  }
  for (const double width : sigma_rels) {
    EMA_RETURN_IF_ERROR(ValidateSchedule({PowerFunction{width}}));
  }
  return absl::OkStatus();
}

bool SynthesisRequest::IsForPresent(const SavedRun& run) const {
  if (!step || *step == run.mark.last_step) return true;
  const Registration& now = run.registration;
  for (size_t i = 0; i < now.tracks.size(); ++i) {
    if (now.tracks[i].schedule.archive && now.saved->tracks[i].step == *step) return true;
  }
  return false;
}

absl::StatusOr<Synthesis> Synthesis::Plan(const SavedRun& present, const ArchiveEntries& entries,
                                          const SynthesisRequest& request) {
  std::shared_ptr<const ArchiveEntry> entry;
  if (!request.IsForPresent(present)) {
    const auto found = std::ranges::find(entries, request.step, &ArchiveEntry::step);
    if (found == entries.end()) {
      return StepError("step ", *request.step, " is not in the archive. The present step is ",
                       present.mark.last_step, ", and the archived ones are: ", StepsText(entries));
    }
    entry = *found;
  }
  const Registration& target = entry ? entry->run() : present.registration;
  Synthesis synthesis(
      present, LayoutFor(entry ? *entry->layout : *present.version.layout, request.names, !entry));
  synthesis.target_ = entry;
  synthesis.recipe_.fills_constants = entry != nullptr;

  const double time = MomentOf(target).front().time;
  ArchiveEntries earlier = entries;
  std::erase_if(earlier, [&](const auto& one) {
    return !AreComparable(one->run(), target) || MomentOf(one->run()).front().time >= time;
  });
  synthesis.Solve(target, earlier, request.sigma_rels);

  SavedRun& run = synthesis.result_.run;
  run = {.mark = present.mark, .registration = target, .synthesized = true};
  run.registration.tracks.clear();
  for (const double width : request.sigma_rels) {
    run.registration.tracks.push_back({NumberText(width), {PowerFunction{width}}});
  }
  run.registration.saved->tracks.assign(request.sigma_rels.size(), target.saved->tracks.front());
  return synthesis;
}

void Synthesis::Solve(const Registration& target, const ArchiveEntries& earlier,
                      const std::vector<double>& sigma_rels) {
  std::vector<Moment> moments;
  for (const auto& entry : earlier) moments.push_back(MomentOf(entry->run()));
  moments.push_back(MomentOf(target));
  const double time = moments.back().front().time;
  recipe_.anchors = moments.back().size();

  std::vector<size_t> chosen = SolvableMoments(moments);
  std::ranges::reverse(chosen);
  std::vector<Source> sources;
  std::vector<Profile> profiles;
  for (const size_t i : chosen) {
    for (size_t track = 0; track < moments[i].size(); ++track) {
      sources.push_back({i < earlier.size() ? earlier[i] : target_, track});
      profiles.push_back(moments[i][track]);
    }
  }
  std::vector<Mix> mixes;
  if (time > 0) {
    std::vector<Profile> wanted;
    wanted.reserve(sigma_rels.size());
    for (const double width : sigma_rels) wanted.push_back({time, PowerFunctionGamma(width)});
    mixes = SolveMixes(profiles, wanted);
  } else {
    // Averaging has not begun, and every track is a copy of the weights.
    mixes.assign(sigma_rels.size(), {std::vector<double>(profiles.size())});
    for (Mix& mix : mixes) mix.weights.front() = 1;
  }
  for (size_t i = 0; i < sources.size(); ++i) {
    Ingredient ingredient;
    for (const Mix& mix : mixes) ingredient.weights.push_back(mix.weights[i]);
    const bool unused = std::ranges::all_of(ingredient.weights, [](double w) { return w == 0; });
    if (unused && i >= recipe_.anchors) continue;
    recipe_.ingredients.push_back(std::move(ingredient));
    sources_.push_back(sources[i]);
  }
  for (size_t i = 0; i < mixes.size(); ++i) {
    result_.averages.push_back(Judge(sigma_rels[i], mixes[i].error, chosen.size() - 1));
  }
}

absl::Status Synthesis::Open(FileSystem& files) {
  TrackReader::Factory readers(files, layout_);
  for (size_t i = 0; i < sources_.size(); ++i) {
    const auto& [entry, track] = sources_[i];
    absl::StatusOr<std::unique_ptr<TrackReader>> reader =
        entry ? readers.Open(*entry, track, i == 0) : readers.Of(present_.version, track, i == 0);
    if (absl::IsDataLoss(reader.status())) damaged_ = entry->path;
    EMA_ASSIGN_OR_RETURN(recipe_.ingredients[i].reader, std::move(reader));
  }
  return absl::OkStatus();
}

absl::StatusOr<Synthesized> Synthesis::Run(HostDevice& host, MixProgress progress) {
  SavedRun& run = result_.run;
  const std::vector<TrackProgress>& tracks = run.registration.saved->tracks;
  const int64_t bytes =
      std::ssize(tracks) * layout_.track_bytes + (target_ ? layout_.constant_bytes : 0);
  EMA_RETURN_IF_ERROR(host.budget().Reserve(bytes).status());
  EMA_ASSIGN_OR_RETURN(
      run.version,
      AllocateUntouched(host, layout_, tracks, target_ ? nullptr : present_.version.constants));
  EMA_RETURN_IF_ERROR(MixTracks(recipe_, run.version, host, progress, damaged_));
  return std::move(result_);
}

}  // namespace ema
