#include "server/core/intake/imported.h"

#include <algorithm>
#include <cstring>
#include <iterator>
#include <unordered_map>
#include <utility>

#include "absl/strings/str_join.h"
#include "common/base/status.h"
#include "common/tensor/wrapped_names.h"

namespace ema {
namespace {

constexpr size_t kDifferencesNamed = 3;

// For each tensor of a model, the file's tensors that have one of its names.
using Sources = std::vector<std::vector<size_t>>;

// Empty if `file` can be cast to `model`.
std::string Difference(const TensorSpec& file, const TensorSpec& model) {
  const auto text = [&](const char* what, const std::string& there, const std::string& here) {
    return absl::StrCat(TensorText(file.name), " has ", what, " ", there, " in the file and ", here,
                        " in the model");
  };
  if (file.shape != model.shape)
    return text("shape", ShapeText(file.shape), ShapeText(model.shape));
  if ((IsFloat(file.dtype) && IsFloat(model.dtype)) ||
      (IsComplex(file.dtype) && IsComplex(model.dtype)) || CheckSameType(file, model).ok()) {
    return "";
  }
  return text("dtype", Quoted(file.dtype_name()), Quoted(model.dtype_name()));
}

// For each of the file's tensors, its name in the model, which may be wrapped in another way.
std::vector<std::string> NamesFor(const Manifest& file, const Manifest& model) {
  std::vector<std::string> saved;
  std::vector<std::string> own;
  saved.reserve(file.size());
  for (const TensorSpec& tensor : file) saved.push_back(tensor.name);
  for (const TensorSpec& tensor : model) std::ranges::move(tensor.names(), std::back_inserter(own));
  return NamesInModel(saved, own);
}

absl::StatusOr<Sources> Match(const Manifest& file, const Manifest& model) {
  const std::vector<std::string> names = NamesFor(file, model);
  std::unordered_map<std::string, size_t> unused;
  for (size_t i = 0; i < file.size(); ++i) unused.emplace(names[i], i);
  Sources sources(model.size());
  std::vector<size_t> missing;
  std::vector<std::string> differences;
  for (size_t i = 0; i < model.size(); ++i) {
    for (const std::string& name : model[i].names()) {
      const auto entry = unused.extract(name);
      if (!entry || model[i].rule == Rule::kIgnore) continue;
      sources[i].push_back(entry.mapped());
      std::string difference = Difference(file[entry.mapped()], model[i]);
      if (!difference.empty()) differences.push_back(std::move(difference));
    }
    if (sources[i].empty() && model[i].rule != Rule::kIgnore) missing.push_back(i);
  }
  if (differences.size() > kDifferencesNamed) {
    differences[kDifferencesNamed] =
        absl::StrCat(differences.size() - kDifferencesNamed, " more differ in shape or dtype");
    differences.resize(kDifferencesNamed + 1);
  }
  if (!missing.empty()) differences.push_back("the file lacks " + TensorsText(model, missing));
  std::vector<size_t> extra;
  for (size_t i = 0; i < file.size(); ++i) {
    if (unused.contains(names[i])) extra.push_back(i);
  }
  if (!extra.empty()) differences.push_back("the model lacks " + TensorsText(file, extra));
  if (differences.empty()) return sources;
  return MismatchError(absl::StrJoin(differences, "; "));
}

bool IsFinite(const Version& imported, size_t tensor) {
  const TensorSpec& spec = imported.layout->manifest[tensor];
  return HostDevice::AllFinite(imported.DataOf(0, tensor), spec.dtype, spec.elements());
}

// Keeping just one of two tensors that differ would lose the other without a word.
absl::Status CheckTied(const Version& imported, const std::vector<size_t>& tensors) {
  const TensorSpec& first = imported.layout->manifest[tensors[0]];
  for (size_t i = 1; i < tensors.size(); ++i) {
    const TensorSpec& other = imported.layout->manifest[tensors[i]];
    if (other.dtype != first.dtype ||
        std::memcmp(imported.DataOf(0, tensors[i]), imported.DataOf(0, tensors[0]),
                    first.bytes()) != 0) {
      return MismatchError(TensorText(other.name), " is tied to ", Quoted(first.name),
                           " in the model, but differs from it in the file");
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckImportFits(const Registration& import, const Registration& model) {
  constexpr const char* kAfresh = "; emactl delete starts afresh";
  if (const absl::Status fits = Match(import.manifest, model.manifest).status(); !fits.ok()) {
    return MismatchError("the file is for another model: ", fits.message(), kAfresh);
  }
  if (CheckSameTracks(import.tracks, model.tracks).ok()) return absl::OkStatus();
  return MismatchError("it has the tracks ", TrackNamesText(model.tracks),
                       ", and would be left with ", TrackNamesText(import.tracks), " alone",
                       kAfresh);
}

std::vector<std::string> WarningsAbout(const Version& imported) {
  const Manifest& manifest = imported.layout->manifest;
  std::vector<size_t> masks;
  for (size_t i = 0; i < manifest.size(); ++i) {
    if (!IsFinite(imported, i)) masks.push_back(i);
  }
  if (masks.empty()) return {};
  return {absl::StrCat("there is NaN or infinity in ", TensorsText(manifest, masks),
                       ", which a trainer that resumes will copy and never average")};
}

absl::StatusOr<Version> FitToTrainer(const Placement& placement, const Version& imported,
                                     const Registration& trainer) {
  EMA_ASSIGN_OR_RETURN(const Sources sources, Match(imported.layout->manifest, trainer.manifest));
  Manifest manifest = trainer.manifest;
  for (size_t i = 0; i < manifest.size(); ++i) {
    if (sources[i].empty()) continue;
    EMA_RETURN_IF_ERROR(CheckTied(imported, sources[i]));
    if (IsPushed(manifest[i].rule) && !IsFinite(imported, sources[i][0])) {
      manifest[i].rule = Rule::kMask;
    }
  }
  Layout layout(std::move(manifest), trainer.shadow);
  HostDevice& host = *placement.host;
  const int64_t bytes = layout.constant_bytes + placement.buffers_per_track() * layout.track_bytes;
  EMA_ASSIGN_OR_RETURN(const Claim room, host.budget().Reserve(bytes));
  EMA_RETURN_IF_ERROR(host.CheckRoom(bytes));
  EMA_ASSIGN_OR_RETURN(Version fitted, AllocateVersion(host, std::move(layout), 1));
  fitted.tracks[0].progress = imported.tracks[0].progress;
  for (size_t i = 0; i < sources.size(); ++i) {
    if (sources[i].empty()) continue;
    EMA_RETURN_IF_ERROR(CopyTensor(host, {imported, 0, sources[i][0]}, {fitted, 0, i}));
  }
  EMA_RETURN_IF_ERROR(placement.PrepareSpares(fitted));
  return placement.MoveIn(std::move(fitted), 1);
}

}  // namespace ema
