// A file system in memory that promises no more than POSIX does: what was not synced may be lost.

#ifndef EMA_TESTS_SUPPORT_CPP_FAULTY_DISK_H_
#define EMA_TESTS_SUPPORT_CPP_FAULTY_DISK_H_

#include <cstring>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "common/base/status.h"
#include "server/storage/files/file_system.h"

namespace ema {

// For one thread.
class FaultyDisk final : public FileSystem {
 public:
  // Comes before every call. If it returns an error, the call fails with it.
  std::function<absl::Status()> before_call = [] { return absl::OkStatus(); };
  // A sync of such a path reports success and does nothing.
  std::function<bool(const std::string&)> skips_sync = [](const std::string&) { return false; };

  // The disk after a power cut. `survives` is asked about each change that was not synced.
  std::unique_ptr<FaultyDisk> AfterPowerCut(const std::function<bool()>& survives) const {
    auto disk = std::make_unique<FaultyDisk>();
    std::map<const Node*, NodePointer> copies;
    disk->root_ = Survivor(*root_, survives, copies);
    return disk;
  }

  absl::Status CreateFolder(const std::string& path) override {
    EMA_RETURN_IF_ERROR(before_call());
    return Find(path).ok() ? absl::OkStatus() : Name(path, std::make_shared<Node>());
  }

  absl::StatusOr<std::vector<std::string>> List(const std::string& path) override {
    EMA_ASSIGN_OR_RETURN(const NodePointer folder, Call(path));
    std::vector<std::string> names;
    for (const auto& entry : folder->names) names.push_back(entry.first);
    return names;
  }

  absl::Status SyncFolder(const std::string& path) override {
    EMA_ASSIGN_OR_RETURN(const NodePointer folder, Call(path));
    if (skips_sync(path)) return absl::OkStatus();
    folder->synced_names = folder->names;
    folder->changes.clear();
    return absl::OkStatus();
  }

  absl::StatusOr<std::unique_ptr<NewFile>> Create(const std::string& path) override {
    EMA_RETURN_IF_ERROR(before_call());
    if (!Find(path).ok()) EMA_RETURN_IF_ERROR(Name(path, std::make_shared<Node>()));
    const NodePointer file = *Find(path);
    file->bytes.clear();
    return std::make_unique<File>(*this, file, path);
  }

  absl::StatusOr<std::unique_ptr<StoredFile>> Open(const std::string& path) override {
    EMA_ASSIGN_OR_RETURN(const NodePointer file, Call(path));
    return std::make_unique<File>(*this, file, path);
  }

  absl::Status Link(const std::string& from, const std::string& to) override {
    EMA_ASSIGN_OR_RETURN(const NodePointer file, Call(from));
    return Name(to, file);
  }

  absl::Status Rename(const std::string& from, const std::string& to) override {
    EMA_ASSIGN_OR_RETURN(const NodePointer node, Call(from));
    if (const auto there = Find(to); there.ok() && !(*there)->names.empty()) {
      return absl::InternalError(to + " is not empty");
    }
    return Change(to, {{Path(from).filename(), nullptr}, {Path(to).filename(), node}});
  }

  // One name at a time, so that it can stop halfway.
  absl::Status Remove(const std::string& path) override {
    const absl::StatusOr<NodePointer> node = Call(path);
    if (!node.ok()) return absl::IsNotFound(node.status()) ? absl::OkStatus() : node.status();
    while (!(*node)->names.empty()) {
      EMA_RETURN_IF_ERROR(Remove(path + "/" + (*node)->names.begin()->first));
    }
    return Name(path, nullptr);
  }

  absl::StatusOr<Fd> Lock(const std::string& /*path*/) override {
    EMA_RETURN_IF_ERROR(before_call());
    return Fd();
  }
  absl::StatusOr<FileInfo> Stat(const std::string& /*path*/) override { return NoRealFiles(); }
  absl::StatusOr<DiskSpace> SpaceAt(const std::string& /*path*/) override { return NoRealFiles(); }
  absl::StatusOr<Fd> LockFolder(const std::string& /*path*/) override { return Fd(); }
  bool IsGone(const Fd& /*lock*/, const std::string& /*path*/) override { return false; }

 private:
  static absl::Status NoRealFiles() { return absl::UnimplementedError("this disk is in memory"); }

  struct Node;
  using NodePointer = std::shared_ptr<Node>;
  using Names = std::map<std::string, NodePointer>;
  using Path = std::filesystem::path;

  // A file or a folder.
  struct Node {
    std::string bytes;
    std::string synced_bytes;
    Names names;
    Names synced_names;
    std::vector<Names> changes;  // Since the last sync. Null removes a name.
  };

  class File final : public NewFile, public StoredFile {
   public:
    File(FaultyDisk& disk, NodePointer node, std::string path)
        : disk_(disk), node_(std::move(node)), path_(std::move(path)) {}

    absl::Status Append(std::span<const Bytes> parts) override {
      absl::Status status = disk_.before_call();
      for (const Bytes part : parts) {
        node_->bytes.append(reinterpret_cast<const char*>(part.data()), part.size());
      }
      if (!status.ok()) node_->bytes.resize(node_->bytes.size() / 2);
      return status;
    }

    absl::Status Sync() override {
      EMA_RETURN_IF_ERROR(disk_.before_call());
      if (!disk_.skips_sync(path_)) node_->synced_bytes = node_->bytes;
      return absl::OkStatus();
    }

    int64_t size() const override { return std::ssize(node_->bytes); }
    void Prefetch(int64_t /*offset*/, int64_t /*bytes*/) const override {}
    absl::StatusOr<Fd> Descriptor() const override { return NoRealFiles(); }

    absl::Status Read(int64_t offset, std::span<const Bytes> parts) const override {
      EMA_RETURN_IF_ERROR(disk_.before_call());
      for (const Bytes part : parts) {
        if (offset + std::ssize(part) > size()) return absl::DataLossError("it is cut short");
        offset += node_->bytes.copy(reinterpret_cast<char*>(part.data()), part.size(), offset);
      }
      return absl::OkStatus();
    }

   private:
    FaultyDisk& disk_;
    const NodePointer node_;
    const std::string path_;
  };

  static void Apply(const Names& change, Names& names) {
    for (const auto& [name, node] : change) {
      names.erase(name);
      if (node) names[name] = node;
    }
  }

  static NodePointer Survivor(const Node& node, const std::function<bool()>& survives,
                              std::map<const Node*, NodePointer>& copies) {
    NodePointer& copy = copies[&node];
    if (copy) return copy;
    copy = std::make_shared<Node>();
    copy->synced_bytes = copy->bytes = survives() ? node.bytes : node.synced_bytes;
    copy->names = node.synced_names;
    for (const Names& change : node.changes) {
      if (survives()) Apply(change, copy->names);
    }
    for (auto& entry : copy->names) entry.second = Survivor(*entry.second, survives, copies);
    copy->synced_names = copy->names;
    return copy;
  }

  absl::StatusOr<NodePointer> Find(const std::string& path) const {
    NodePointer node = root_;
    for (const Path& part : Path(path).relative_path()) {
      const auto found = node->names.find(part);
      if (found == node->names.end()) return absl::NotFoundError(path + " does not exist");
      node = found->second;
    }
    return node;
  }

  absl::StatusOr<NodePointer> Call(const std::string& path) const {
    EMA_RETURN_IF_ERROR(before_call());
    return Find(path);
  }

  // In the folder that holds `path`.
  absl::Status Change(const std::string& path, const Names& change) {
    EMA_ASSIGN_OR_RETURN(const NodePointer folder, Find(Path(path).parent_path()));
    Apply(change, folder->names);
    folder->changes.push_back(change);
    return absl::OkStatus();
  }

  absl::Status Name(const std::string& path, const NodePointer& node) {
    return Change(path, {{Path(path).filename(), node}});
  }

  NodePointer root_ = std::make_shared<Node>();
};

}  // namespace ema

#endif  // EMA_TESTS_SUPPORT_CPP_FAULTY_DISK_H_
