#ifndef EMA_CLIENT_CPP_EMA_CREDENTIALS_H_
#define EMA_CLIENT_CPP_EMA_CREDENTIALS_H_

#include <string>

namespace ema {

// What a client shows to a daemon, and whom it trusts. A field that is empty comes from the
// environment: $EMA_SIDECAR_TOKEN, $EMA_SIDECAR_TOKEN_FILE, $EMA_SIDECAR_TLS_CA, and so on.
struct Credentials {
  std::string token;
  std::string token_file;
  // The rest are PEM files, and apply to a TCP address alone. Any of them turns TLS on.
  std::string tls_ca;  // Who signed the daemon's certificate, or "system" for the machine's list.
  std::string tls_cert;
  std::string tls_key;
};

}  // namespace ema

#endif  // EMA_CLIENT_CPP_EMA_CREDENTIALS_H_
