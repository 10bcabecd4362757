// Reads tokens, certificates and keys. No error here repeats a secret.

#ifndef EMA_COMMON_PROTOCOL_SECRETS_SECRETS_H_
#define EMA_COMMON_PROTOCOL_SECRETS_SECRETS_H_

#include <chrono>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "common/protocol/address.h"

namespace ema {

// A token travels in this field of a call's metadata, after the prefix.
inline constexpr const char* kTokenField = "authorization";
inline constexpr const char* kTokenPrefix = "Bearer ";

// `given`, or else the environment's `variable`, trimmed, or else nothing.
std::string GivenOrVariable(const std::string& given, const std::string& variable);

// The first of `given`, what `file` holds, what the file that $`variable`_FILE names holds, and
// $`variable`. Empty if none is set.
absl::StatusOr<std::string> FindToken(const std::string& given, const std::string& file,
                                      const std::string& variable);

// Its time does not depend on how much of the two agrees.
bool IsSameToken(absl::string_view a, absl::string_view b);

// The text of a PEM file of one or more certificates.
absl::StatusOr<std::string> ReadCertificates(const std::string& path);

// As PEM text.
struct TlsIdentity {
  std::string certificates;
  std::string key;
};

// Checks that the key is that of the first certificate. With neither file, the result is empty.
absl::StatusOr<TlsIdentity> ReadTlsIdentity(const std::string& certificate_file,
                                            const std::string& key_file);

// How often a process that lasts looks at its certificates again.
inline constexpr std::chrono::hours kExpiryCheckPeriod(24);

// A warning about `what` if a certificate in `pem` has expired or is about to. Else empty.
std::string ChainExpiry(const std::string& pem, const std::string& what);
// The same, but only if that holds for all, since a list of authorities may keep old ones.
std::string AuthoritiesExpiry(const std::string& pem, const std::string& what);

// Whether it is a Unix socket or a loopback address.
bool StaysOnMachine(const Address& address);

}  // namespace ema

#endif  // EMA_COMMON_PROTOCOL_SECRETS_SECRETS_H_
