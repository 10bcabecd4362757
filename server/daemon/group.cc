#include "server/daemon/group.h"

#include <grp.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>

#include "absl/strings/numbers.h"
#include "common/base/status.h"

namespace ema {
namespace {

constexpr mode_t kUserOnly = S_IRWXG | S_IRWXO;
constexpr mode_t kUserAndGroup = S_IRWXO;

}  // namespace

absl::StatusOr<Group> Group::Adopt(const std::string& name) {
  umask(kUserOnly);
  Group self;
  if (name.empty()) return self;
  self.name_ = name;
  if (const group* entry = getgrnam(name.c_str())) {
    self.id_ = entry->gr_gid;
  } else if (gid_t id = 0; absl::SimpleAtoi(name, &id) && id != static_cast<gid_t>(-1)) {
    self.id_ = id;
  } else {
    return InvalidError("--group: there is no group ", Quoted(name));
  }
  umask(kUserAndGroup);
  return self;
}

absl::Status Group::Give(const std::string& path, mode_t added) const {
  struct stat info{};
  const bool found = stat(path.c_str(), &info) == 0;
  // Another member of the group may own it, and have done this already.
  if (found && info.st_gid == *id_ && (info.st_mode & added) == added) return absl::OkStatus();
  if (found && (info.st_mode & S_ISVTX) != 0) {
    return InvalidError(path, " is everyone's folder; with --group, name one of the daemon's own");
  }
  if (found && chown(path.c_str(), -1, *id_) == 0 &&
      chmod(path.c_str(), (info.st_mode & ALLPERMS) | added) == 0) {
    return absl::OkStatus();
  }
  return ErrnoError(absl::StrCat("cannot give ", path, " to the group ", Quoted(name_)));
}

absl::Status Group::CreateFolders(const std::string& path) const {
  std::filesystem::path partial;
  for (const std::filesystem::path& part : std::filesystem::path(path)) {
    partial /= part;
    if (std::error_code ignored; std::filesystem::is_directory(partial, ignored)) continue;
    EMA_RETURN_IF_ERROR(CreateFolder(partial));
    EMA_RETURN_IF_ERROR(Give(partial, S_IRGRP | S_IXGRP));
  }
  return absl::OkStatus();
}

absl::Status Group::ShareFolder(const std::string& path) const {
  if (!id_) return absl::OkStatus();
  EMA_RETURN_IF_ERROR(CreateFolders(path));
  return Give(path, S_IRWXG | S_ISGID);
}

absl::Status Group::BeforeListening(const Address& address) const {
  if (!id_ || !address.is_local()) return absl::OkStatus();
  if (address.is_default) {
    return InvalidError("the default socket is in a private folder; with --group, pass --listen");
  }
  EMA_RETURN_IF_ERROR(CreateFolders(std::filesystem::path(address.path).parent_path()));
  umask(kUserOnly);
  return absl::OkStatus();
}

absl::Status Group::ShareSockets(const Address& address) const {
  if (!id_ || !address.is_local()) return absl::OkStatus();
  umask(kUserAndGroup);
  // The fd socket first: a client that finds only gRPC's would settle for streaming.
  EMA_RETURN_IF_ERROR(Give(address.fd_socket_path(), S_IRGRP | S_IWGRP));
  return Give(address.path, S_IRGRP | S_IWGRP);
}

}  // namespace ema
