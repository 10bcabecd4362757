// Who may do what.

#ifndef EMA_SERVER_RPC_CONNECTIONS_ACCESS_H_
#define EMA_SERVER_RPC_CONNECTIONS_ACCESS_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "common/protocol/address.h"
#include "common/protocol/secrets/secrets.h"

namespace ema {

// As emad's flags.
struct AccessOptions {
  std::string token_file;
  std::string read_token_file;
  std::string tls_cert;
  std::string tls_key;
  std::string tls_client_ca;
  bool insecure = false;
};

// Each includes those before it.
enum class Right : uint8_t { kNone, kRead, kFull };

// What an RPC of ema.v1 needs. That is kFull for all but those that are known to change nothing.
Right RightFor(absl::string_view rpc);

// UNAUTHENTICATED unless `held` is enough for `action`.
absl::Status CheckRight(Right held, Right needed, absl::string_view action);

// Does not change. As it is constructed by default, it lets everyone do everything.
class Access {
 public:
  // Reads the files and the environment, and refuses what would leave `address` exposed.
  static absl::StatusOr<Access> Load(const AccessOptions& options, const Address& address);

  bool needs_token() const { return !token_.empty(); }
  bool needs_certificate() const { return !client_ca_.empty(); }
  bool uses_tls() const { return !identity_.key.empty(); }
  const TlsIdentity& identity() const { return identity_; }
  const std::string& client_ca() const { return client_ca_; }

  // UNAUTHENTICATED for a token that is needed, and is empty or wrong.
  absl::StatusOr<Right> RightOf(absl::string_view token) const;

  // One for each of its files of certificates that has expired or is about to.
  std::vector<std::string> ExpiryWarnings() const;

  // What a client needs, for the log: "none", or the likes of "tls,token".
  std::string Summary() const;

 private:
  absl::Status CheckTokens() const;
  absl::Status CheckExposure(const Address& address, bool insecure) const;

  std::string token_;
  std::string read_token_;
  TlsIdentity identity_;
  std::string client_ca_;
};

}  // namespace ema

#endif  // EMA_SERVER_RPC_CONNECTIONS_ACCESS_H_
