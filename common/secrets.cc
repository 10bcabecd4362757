#include "common/secrets.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <openssl/crypto.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/sha.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <memory>

#include "absl/strings/ascii.h"
#include "common/memfd.h"
#include "common/status.h"

namespace ema {
namespace {

constexpr size_t kMaxTokenBytes = 1024;
// Far more than a bundle of every public authority.
constexpr size_t kMaxFileBytes = size_t{4} << 20;

// It may be a pipe. Errors say `what` it is, since a secret is easily given in place of its path.
absl::StatusOr<std::string> ReadSmallFile(const std::string& path, const std::string& what) {
  const Fd fd(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!fd.valid()) return InvalidError(ErrnoError("cannot open " + what).message());
  std::string text;
  std::array<char, 4096> block{};
  while (text.size() <= kMaxFileBytes) {
    const ssize_t count = read(fd.get(), block.data(), block.size());
    if (count == 0) return text;
    if (count > 0) {
      text.append(block.data(), count);
    } else if (errno != EINTR) {
      return InvalidError(ErrnoError("cannot read " + what).message());
    }
  }
  return InvalidError(what, " is over ", kMaxFileBytes, " bytes");
}

absl::StatusOr<std::string> CheckedToken(absl::string_view text, const std::string& what) {
  const absl::string_view token = absl::StripAsciiWhitespace(text);
  if (token.empty()) return InvalidError(what, " is empty");
  if (token.size() > kMaxTokenBytes ||
      !std::all_of(token.begin(), token.end(), absl::ascii_isgraph)) {
    return InvalidError(what, " must be one word of at most ", kMaxTokenBytes, " ASCII characters");
  }
  return std::string(token);
}

std::array<unsigned char, SHA256_DIGEST_LENGTH> DigestOf(absl::string_view text) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  if (SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(), digest.data()) ==
      nullptr) {
    std::abort();  // Or else every token would be the same.
  }
  return digest;
}

// The first object of its kind in `pem`, or null. It never asks for a passphrase.
template <class Object>
std::shared_ptr<Object> Parse(const std::string& pem,
                              Object* (*parse)(BIO*, Object**, pem_password_cb*, void*),
                              void (*release)(Object*)) {
  const std::shared_ptr<BIO> input(BIO_new_mem_buf(pem.data(), static_cast<int>(pem.size())),
                                   BIO_free);
  const auto no_passphrase = [](char*, int, int, void*) { return -1; };
  std::shared_ptr<Object> object(parse(input.get(), nullptr, no_passphrase, nullptr), release);
  ERR_clear_error();
  return object;
}

}  // namespace

std::string GivenOrVariable(const std::string& given, const std::string& variable) {
  const char* value = std::getenv(variable.c_str());
  return given.empty() && value != nullptr ? value : given;
}

absl::StatusOr<std::string> FindToken(const std::string& given, const std::string& file,
                                      const std::string& variable) {
  if (!given.empty()) return CheckedToken(given, "the token");
  if (const std::string path = GivenOrVariable(file, variable + "_FILE"); !path.empty()) {
    const std::string what = file.empty() ? "the file in $" + variable + "_FILE" : "the token file";
    EMA_ASSIGN_OR_RETURN(const std::string text, ReadSmallFile(path, what));
    return CheckedToken(text, what);
  }
  std::string text = GivenOrVariable("", variable);
  if (text.empty()) return text;
  return CheckedToken(text, "$" + variable);
}

bool IsSameToken(absl::string_view a, absl::string_view b) {
  return CRYPTO_memcmp(DigestOf(a).data(), DigestOf(b).data(), SHA256_DIGEST_LENGTH) == 0;
}

absl::StatusOr<std::string> ReadCertificates(const std::string& path) {
  EMA_ASSIGN_OR_RETURN(std::string pem, ReadSmallFile(path, "the certificate " + Quoted(path)));
  if (Parse(pem, PEM_read_bio_X509, X509_free)) return pem;
  return InvalidError(Quoted(path), " holds no certificate in the PEM format");
}

absl::StatusOr<TlsIdentity> ReadTlsIdentity(const std::string& certificate_file,
                                            const std::string& key_file) {
  TlsIdentity identity;
  if (certificate_file.empty() != key_file.empty()) {
    return InvalidError("a TLS certificate and its key go together, and only one is given");
  }
  if (key_file.empty()) return identity;
  EMA_ASSIGN_OR_RETURN(identity.certificates, ReadCertificates(certificate_file));
  EMA_ASSIGN_OR_RETURN(identity.key, ReadSmallFile(key_file, "the TLS key's file"));
  const auto key = Parse(identity.key, PEM_read_bio_PrivateKey, EVP_PKEY_free);
  if (!key) return InvalidError(Quoted(key_file), " holds no PEM key without a passphrase");
  const auto certificate = Parse(identity.certificates, PEM_read_bio_X509, X509_free);
  if (X509_check_private_key(certificate.get(), key.get()) == 1) return identity;
  ERR_clear_error();
  return InvalidError(Quoted(key_file), " is not the key of ", Quoted(certificate_file));
}

bool StaysOnMachine(const Address& address) {
  in_addr number{};
  return address.is_local() || address.host == "localhost" || address.host == "[::1]" ||
         (inet_pton(AF_INET, address.host.c_str(), &number) == 1 &&
          ntohl(number.s_addr) >> 24 == IN_LOOPBACKNET);
}

}  // namespace ema
