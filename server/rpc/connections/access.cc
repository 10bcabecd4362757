#include "server/rpc/connections/access.h"

#include "common/base/reason.h"
#include "common/base/status.h"

namespace ema {
namespace {

// Nothing slows down a client that guesses, so a token has to be too long for that.
constexpr size_t kLeastTokenBytes = 16;

}  // namespace

Right RightFor(absl::string_view rpc) {
  // Attach is how an evaluator holds a transient model.
  for (const absl::string_view reading : {"Attach", "Describe", "List", "ListStored", "Reserve",
                                          "Snapshot", "Stats", "Synthesize", "Watch"}) {
    if (rpc == reading) return Right::kRead;
  }
  return Right::kFull;
}

absl::Status CheckRight(Right held, Right needed, absl::string_view action) {
  if (held >= needed) return absl::OkStatus();
  if (held == Right::kNone) {
    return absl::UnauthenticatedError(
        absl::StrCat(action, " needs a token; send Authenticate first"));
  }
  return Because(kReadOnly, absl::UnauthenticatedError(absl::StrCat(
                                "the token is read-only, and ", action, " needs the full token")));
}

absl::StatusOr<Access> Access::Load(const AccessOptions& options, const Address& address) {
  Access access;
  EMA_ASSIGN_OR_RETURN(access.token_, FindToken("", options.token_file, "EMA_SIDECAR_TOKEN"));
  const absl::StatusOr<std::string> read_token =
      FindToken("", options.read_token_file, "EMA_SIDECAR_READ_TOKEN");
  EMA_RETURN_IF_ERROR(WithContext(read_token.status(), "the read-only token"));
  access.read_token_ = *read_token;
  EMA_RETURN_IF_ERROR(access.CheckTokens());
  EMA_ASSIGN_OR_RETURN(access.identity_, ReadTlsIdentity(options.tls_cert, options.tls_key));
  if (!options.tls_client_ca.empty()) {
    if (!access.uses_tls()) return InvalidError("--tls-client-ca needs --tls-cert and --tls-key");
    EMA_ASSIGN_OR_RETURN(access.client_ca_, ReadCertificates(options.tls_client_ca));
  }
  EMA_RETURN_IF_ERROR(access.CheckExposure(address, options.insecure));
  return access;
}

absl::Status Access::CheckTokens() const {
  for (const std::string* token : {&token_, &read_token_}) {
    if (token->empty() || token->size() >= kLeastTokenBytes) continue;
    return InvalidError("a token takes ", kLeastTokenBytes,
                        " characters or more; make one with: openssl rand -hex 32");
  }
  if (read_token_.empty()) return absl::OkStatus();
  if (token_.empty()) return InvalidError("a read-only token needs a full token beside it");
  if (token_ == read_token_) return InvalidError("the read-only token is the same as the full one");
  return absl::OkStatus();
}

absl::Status Access::CheckExposure(const Address& address, bool insecure) const {
  if (address.is_local() && uses_tls()) {
    return InvalidError("TLS is for a TCP address, and not for ", address.text);
  }
  if (StaysOnMachine(address)) return absl::OkStatus();
  if (needs_token() && !uses_tls()) {
    return InvalidError(address.text, " can be reached from other machines, and a token must not ",
                        "travel there as plain text; pass --tls-cert and --tls-key");
  }
  if (needs_token() || needs_certificate() || insecure) return absl::OkStatus();
  return InvalidError(address.text, " can be reached from other machines, so it needs --tls-cert ",
                      "and --tls-key, with --token-file or --tls-client-ca; or pass --insecure to ",
                      "give everyone there full access");
}

absl::StatusOr<Right> Access::RightOf(absl::string_view token) const {
  if (!needs_token()) return Right::kFull;
  if (token.empty()) {
    return absl::UnauthenticatedError(
        "the daemon needs a token; set $EMA_SIDECAR_TOKEN_FILE or $EMA_SIDECAR_TOKEN");
  }
  if (IsSameToken(token, token_)) return Right::kFull;
  if (IsSameToken(token, read_token_)) return Right::kRead;
  return absl::UnauthenticatedError("the token is not one of the daemon's");
}

std::vector<std::string> Access::ExpiryWarnings() const {
  std::vector<std::string> warnings = {
      ChainExpiry(identity_.certificates, "the certificate in --tls-cert"),
      AuthoritiesExpiry(client_ca_, "the certificate in --tls-client-ca")};
  std::erase(warnings, "");
  return warnings;
}

std::string Access::Summary() const {
  const std::string tls = needs_certificate() ? "mutual-tls" : "tls";
  if (!needs_token()) return uses_tls() ? tls : "none";
  return uses_tls() ? tls + ",token" : "token";
}

}  // namespace ema
