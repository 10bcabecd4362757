#include "common/protocol/address.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "common/base/random_id.h"
#include "common/base/status.h"
#include "common/base/typed.h"

namespace ema {
namespace {

// What sockaddr_un holds, less the fd socket's suffix.
constexpr size_t kMaxSocketPath = 104;

// Keeps apart the daemons of two jobs on one node, since a scheduler kills each with its job.
std::string JobSuffix() {
  std::string job = Variable("SLURM_JOB_ID");
  std::erase_if(job, [](char c) { return !absl::ascii_isalnum(c); });
  return job.empty() ? "" : "-job" + job;
}

// Not under $XDG_RUNTIME_DIR, which is removed at logout while training goes on.
absl::StatusOr<std::string> DefaultSocketPath() {
  const std::string name = absl::StrCat("/ema-sidecar-", geteuid(), JobSuffix());
  const std::string file = "/emad.sock";
  std::string base = Variable("TMPDIR");
  if (!base.starts_with('/') || base.size() + name.size() + file.size() > kMaxSocketPath) {
    base = "/tmp";
  }
  const std::string folder = base + name;
  EMA_RETURN_IF_ERROR(CreateFolder(folder));
  struct stat info{};
  if (lstat(folder.c_str(), &info) != 0 || !S_ISDIR(info.st_mode) || info.st_uid != geteuid() ||
      (info.st_mode & (S_IRWXG | S_IRWXO)) != 0) {
    return absl::PermissionDeniedError(absl::StrCat(
        folder, " is not a folder that is private to this user; remove it, or name an address"));
  }
  return folder + file;
}

absl::StatusOr<Address> UnixAddress(absl::string_view path) {
  std::error_code error;
  Address address;
  address.path = std::filesystem::absolute(TypedPath(path), error).lexically_normal();
  if (path.empty() || error) return InvalidError("\"unix:\" needs the path of a socket");
  if (address.path.size() > kMaxSocketPath) {
    return InvalidError("the socket path ", Quoted(address.path), " has ", address.path.size(),
                        " bytes; the limit is ", kMaxSocketPath);
  }
  address.text = "unix:" + address.path;
  return address;
}

absl::StatusOr<Address> TcpAddress(const std::string& text) {
  const size_t colon = text.rfind(':');
  int port = -1;
  if (colon == std::string::npos || colon == 0 || text.find('/') != std::string::npos ||
      !absl::SimpleAtoi(text.substr(colon + 1), &port) || port < 0 || port > 65535) {
    return InvalidError("the address ", Quoted(text), " is neither unix:PATH nor HOST:PORT");
  }
  const std::string host = Trimmed(text.substr(0, colon));
  return Address{.text = host + ":" + Trimmed(text.substr(colon + 1)), .host = Keyword(host)};
}

// The end of the address for people, and its FNV-1a hash to tell addresses apart. A later release
// must come to the same name, or it will not find the checkpoints.
std::string FolderNameOf(const Address& address) {
  constexpr size_t kReadableBytes = 48;
  const std::string& text = address.text;
  uint64_t hash = 0xcbf29ce484222325;
  for (const char c : text) hash = (hash ^ static_cast<unsigned char>(c)) * 0x100000001b3;
  int port = -1;
  if (!address.is_local() && absl::SimpleAtoi(text.substr(address.host.size() + 1), &port) &&
      port == 0) {
    hash = RandomId();
  }
  std::string readable = text.substr(text.size() - std::min(text.size(), kReadableBytes));
  for (char& c : readable) c = absl::ascii_isalnum(c) ? c : '_';
  return absl::StrCat(readable, "-", absl::Hex(hash, absl::kZeroPad16));
}

}  // namespace

std::string Address::grpc_target() const {
  if (!is_local()) return text;
  std::string target = "unix:";
  for (const char c : path) {
    if (absl::ascii_isalnum(c) || c == '/' || c == '.' || c == '-' || c == '_') {
      target += c;
    } else {
      absl::StrAppend(&target, "%", absl::Hex(static_cast<unsigned char>(c), absl::kZeroPad2));
    }
  }
  return target;
}

std::optional<std::string> SocketPathIn(const std::string& text) {
  constexpr absl::string_view kScheme = "unix:";
  const std::string address = Trimmed(text);
  if (!absl::StartsWithIgnoreCase(address, kScheme)) return std::nullopt;
  return Trimmed(absl::StripPrefix(address.substr(kScheme.size()), "//"));
}

absl::StatusOr<Address> ResolveAddress(const std::string& text) {
  std::string chosen = Trimmed(text);
  if (chosen.empty()) chosen = Variable("EMA_SIDECAR_ADDRESS");
  if (chosen.empty()) {
    EMA_ASSIGN_OR_RETURN(const std::string path, DefaultSocketPath());
    EMA_ASSIGN_OR_RETURN(Address address, UnixAddress(path));
    address.is_default = true;
    return address;
  }
  if (chosen.find(',') != std::string::npos) {
    return InvalidError("the address ", Quoted(chosen),
                        " holds a comma; for several daemons, give a list");
  }
  const std::optional<std::string> path = SocketPathIn(chosen);
  return path ? UnixAddress(*path) : TcpAddress(chosen);
}

std::string DefaultStateDir(const Address& address) {
  const std::string chosen = Variable("EMA_SIDECAR_STATE_DIR");
  if (!chosen.empty()) return TypedPath(chosen);
  std::string base = Variable("XDG_STATE_HOME");
  if (base.empty()) {
    const std::string home = Variable("HOME");
    base = home.empty() ? absl::StrCat("/var/tmp/state-", geteuid()) : home + "/.local/state";
  }
  // A home folder is often shared by the nodes of a cluster.
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  return absl::StrCat(base, "/ema-sidecar/", host.data(), JobSuffix(), "/", FolderNameOf(address));
}

absl::Status CreateFolder(const std::string& path) {
  std::filesystem::path partial;
  for (const std::filesystem::path& part : std::filesystem::path(path)) {
    partial /= part;
    std::error_code ignored;
    if (std::filesystem::is_directory(partial, ignored)) continue;
    // Another process may be creating it too.
    if (mkdir(partial.c_str(), S_IRWXU) != 0 &&
        (errno != EEXIST || !std::filesystem::is_directory(partial, ignored))) {
      return ErrnoError(absl::StrCat("cannot create the folder ", partial.string()));
    }
  }
  return absl::OkStatus();
}

std::string PrepareLogFile(const std::string& state_dir, const Address& address) {
  const bool writable = CreateFolder(state_dir).ok() && access(state_dir.c_str(), W_OK | X_OK) == 0;
  return writable || !address.is_local() ? state_dir + "/emad.log" : address.path + ".log";
}

}  // namespace ema
