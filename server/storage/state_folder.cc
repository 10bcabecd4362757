#include "server/storage/state_folder.h"

#include <xxhash.h>

#include <algorithm>
#include <filesystem>
#include <utility>

#include "absl/strings/ascii.h"
#include "common/status.h"

namespace ema {
namespace {

// Of a model's name, for people to find its folder by. The hash is what tells names apart.
constexpr size_t kReadableBytes = 48;

std::string ParentOf(const std::string& path) { return std::filesystem::path(path).parent_path(); }

}  // namespace

absl::Status StateFolder::CreateWithParents(const std::string& path) {
  const std::string parent = ParentOf(path);
  absl::Status status = files_.CreateFolder(path);
  if (absl::IsNotFound(status) && parent != path) {
    EMA_RETURN_IF_ERROR(CreateWithParents(parent));
    status = files_.CreateFolder(path);
  }
  EMA_RETURN_IF_ERROR(status);
  // Those of an earlier call that failed come too, since it alone knew that they were new.
  unsynced_.insert(parent);
  for (; !unsynced_.empty(); unsynced_.erase(unsynced_.begin())) {
    EMA_RETURN_IF_ERROR(files_.SyncFolder(*unsynced_.begin()));
  }
  return absl::OkStatus();
}

absl::Status StateFolder::Claim() {
  if (read_only_) return InvalidError("the state folder ", path_, " is open only for reading");
  const MutexLock lock(mutex_);
  if (claimed_) return absl::OkStatus();
  EMA_RETURN_IF_ERROR(CreateWithParents(path_));
  if (!lock_) {
    // The kernel drops the lock with its process, so the file means nothing and is never removed.
    absl::StatusOr<Fd> taken = files_.Lock(path_ + "/lock");
    if (absl::IsAlreadyExists(taken.status())) {
      return absl::AlreadyExistsError(absl::StrCat(
          "the state folder ", path_, " is locked by another emad; give each its own --state-dir"));
    }
    if (!absl::IsUnimplemented(taken.status())) {
      EMA_ASSIGN_OR_RETURN(lock_, std::move(taken));
    }
  }
  EMA_RETURN_IF_ERROR(CreateWithParents(models_path()));
  EMA_ASSIGN_OR_RETURN(const std::vector<std::string> names, files_.List(models_path()));
  for (const std::string& name : names) {
    if (name.ends_with(kPartialSuffix)) files_.Remove(models_path() + "/" + name).IgnoreError();
  }
  claimed_ = true;
  return absl::OkStatus();
}

absl::Status StateFolder::CreateModelFolder(const std::string& path) {
  EMA_RETURN_IF_ERROR(Claim());
  EMA_RETURN_IF_ERROR(files_.CreateFolder(models_path()));
  EMA_RETURN_IF_ERROR(files_.CreateFolder(path));
  return files_.SyncFolder(models_path());
}

bool StateFolder::IsUnguarded() const {
  const MutexLock lock(mutex_);
  return claimed_ && !lock_;
}

std::string StateFolder::PathOf(const std::string& model) const {
  std::string readable = model.substr(0, kReadableBytes);
  for (char& c : readable) c = absl::ascii_isalnum(c) ? absl::ascii_tolower(c) : '_';
  const XXH128_hash_t hash = XXH3_128bits(model.data(), model.size());
  return absl::StrCat(models_path(), "/", readable, "-", absl::Hex(hash.high64, absl::kZeroPad16),
                      absl::Hex(hash.low64, absl::kZeroPad16));
}

absl::StatusOr<std::vector<std::string>> StateFolder::ListModels() {
  absl::StatusOr<std::vector<std::string>> names = files_.List(models_path());
  if (absl::IsNotFound(names.status())) return std::vector<std::string>();
  EMA_RETURN_IF_ERROR(names.status());
  std::erase_if(*names, [](const std::string& name) { return name.ends_with(kPartialSuffix); });
  std::sort(names->begin(), names->end());
  for (std::string& name : *names) name = absl::StrCat(models_path(), "/", name);
  return names;
}

}  // namespace ema
