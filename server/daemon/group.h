#ifndef EMA_SERVER_DAEMON_GROUP_H_
#define EMA_SERVER_DAEMON_GROUP_H_

#include <sys/types.h>

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "common/protocol/address.h"

namespace ema {

// Who may use the daemon's sockets and files besides its user: one group, or nobody.
class Group {
 public:
  // `name` is a group's name or number, or empty for nobody. Sets the process's umask to suit.
  static absl::StatusOr<Group> Adopt(const std::string& name);

  // With a group: creates the folder, and gives it and all that will be made in it to the group.
  absl::Status ShareFolder(const std::string& path) const;

  // Make the sockets between these two. They are private until the second, so that the user's own
  // group never has them.
  absl::Status BeforeListening(const Address& address) const;
  absl::Status ShareSockets(const Address& address) const;

 private:
  absl::Status Give(const std::string& path, mode_t added) const;
  // Lets the group through those folders that it has to create.
  absl::Status CreateFolders(const std::string& path) const;

  std::string name_;
  std::optional<gid_t> id_;
};

}  // namespace ema

#endif  // EMA_SERVER_DAEMON_GROUP_H_
