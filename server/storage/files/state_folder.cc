#include "server/storage/files/state_folder.h"

#include <xxhash.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "common/base/status.h"
#include "server/log/log.h"
#include "server/storage/files/version_folder.h"

namespace ema {
namespace {

// Of a model's name, for people to find its folder by. The hash is what tells names apart.
constexpr size_t kReadableBytes = 48;
constexpr const char* kLockFile = "/lock";
constexpr const char* kOrderFile = "/order";
// Room for 64 bits in decimal, and a line's end.
constexpr int64_t kMostOrderBytes = 32;

std::string ParentOf(const std::string& path) { return std::filesystem::path(path).parent_path(); }

std::string Readable(const std::string& model) {
  std::string readable = model.substr(0, kReadableBytes);
  for (char& c : readable) c = absl::ascii_isalnum(c) ? absl::ascii_tolower(c) : '_';
  return readable;
}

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
    const absl::Status synced = files_.SyncFolder(*unsynced_.begin());
    if (!absl::IsNotFound(synced)) EMA_RETURN_IF_ERROR(synced);  // It may have been removed since.
  }
  return absl::OkStatus();
}

bool StateFolder::IsLost() {
  if (lock_) return files_.IsGone(*lock_, path_ + kLockFile);
  return absl::IsNotFound(files_.List(path_).status());
}

// The file's lock is the one that other machines see. The folder's holds whatever becomes of the
// file, and needs no right to write. The kernel drops both with their process, so the file means
// nothing and is never removed.
absl::Status StateFolder::TakeLocks() {
  if (lock_ && files_.IsGone(*lock_, path_ + kLockFile)) lock_.reset();
  if (folder_lock_ && files_.IsGone(*folder_lock_, path_)) folder_lock_.reset();
  if (!folder_lock_) {
    absl::StatusOr<Fd> taken = files_.LockFolder(path_);
    if (absl::IsAlreadyExists(taken.status())) return taken.status();
    if (taken.ok()) folder_lock_ = *std::move(taken);
  }
  if (lock_) return absl::OkStatus();
  absl::StatusOr<Fd> taken = files_.Lock(path_ + kLockFile);
  if (absl::IsUnimplemented(taken.status())) return absl::OkStatus();
  EMA_ASSIGN_OR_RETURN(lock_, std::move(taken));
  return absl::OkStatus();
}

absl::Status StateFolder::Claim() {
  if (read_only_) return InvalidError("the state folder ", path_, " is open only for reading");
  const MutexLock lock(mutex_);
  if (claimed_ && !IsLost()) return absl::OkStatus();
  const bool just_lost = std::exchange(claimed_, false);
  was_lost_ |= just_lost;
  const absl::Status prepared = was_lost_ && prepare_ ? prepare_() : absl::OkStatus();
  if (just_lost) Log(LogLevel::kWarning, "state_folder_lost", {{"folder", path_}});
  EMA_RETURN_IF_ERROR(prepared);
  EMA_RETURN_IF_ERROR(CreateWithParents(path_));
  const absl::Status locked = TakeLocks();
  if (absl::IsAlreadyExists(locked)) {
    return absl::AlreadyExistsError(absl::StrCat(
        "the state folder ", path_, " is locked by another emad; give each its own --state-dir"));
  }
  EMA_RETURN_IF_ERROR(locked);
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

absl::Status StateFolder::SetAside(const std::string& path) {
  EMA_RETURN_IF_ERROR(Claim());
  return files_.Rename(path, path + kDamagedSuffix);
}

bool StateFolder::IsUnguarded() const {
  const MutexLock lock(mutex_);
  return claimed_ && !lock_;
}

std::string StateFolder::PathOf(const std::string& model) const {
  const XXH128_hash_t hash = XXH3_128bits(model.data(), model.size());
  return absl::StrCat(models_path(), "/", Readable(model), "-",
                      absl::Hex(hash.high64, absl::kZeroPad16),
                      absl::Hex(hash.low64, absl::kZeroPad16));
}

std::array<std::string, 2> StateFolder::StartsOfFamily(const std::string& model) const {
  const std::string start = absl::StrCat(models_path(), "/", Readable(model));
  return {start + "-", start + "_"};
}

absl::StatusOr<std::vector<std::string>> StateFolder::ListModels() const {
  absl::StatusOr<std::vector<std::string>> names = files_.List(models_path());
  if (absl::IsNotFound(names.status())) return std::vector<std::string>();
  EMA_RETURN_IF_ERROR(names.status());
  std::erase_if(*names, [](const std::string& name) { return name.ends_with(kPartialSuffix); });
  std::sort(names->begin(), names->end());
  for (std::string& name : *names) name = absl::StrCat(models_path(), "/", name);
  return names;
}

absl::StatusOr<int64_t> StateFolder::ReadOrder() {
  const absl::StatusOr<std::unique_ptr<StoredFile>> file = files_.Open(path_ + kOrderFile);
  if (absl::IsNotFound(file.status())) return 0;
  EMA_RETURN_IF_ERROR(file.status());
  std::string text(std::min((*file)->size(), kMostOrderBytes), '\0');
  EMA_RETURN_IF_ERROR((*file)->Read(0, std::array{BytesOf(text)}));
  if (int64_t since = 0; absl::SimpleAtoi(text, &since)) return since;
  return absl::DataLossError(absl::StrCat(path_, kOrderFile, " holds no number"));
}

absl::Status StateFolder::WriteOrder(int64_t since) {
  if (ReadOrder().value_or(0) == since) return absl::OkStatus();
  EMA_RETURN_IF_ERROR(Claim());
  return ReplaceText(files_, path_, kOrderFile, absl::StrCat(since, "\n"));
}

}  // namespace ema
