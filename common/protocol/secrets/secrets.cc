#include "common/protocol/secrets/secrets.h"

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
#include <ctime>
#include <memory>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "common/base/status.h"
#include "common/base/typed.h"
#include "common/base/units.h"
#include "common/os/memfd.h"

namespace ema {
namespace {

constexpr size_t kMaxTokenBytes = 1024;
// Far more than a bundle of every public authority.
constexpr size_t kMaxFileBytes = size_t{4} << 20;
// Time to get a new certificate, and to restart the daemon between two long runs.
constexpr double kExpiryNoticeSeconds = 14 * 86400;

// It may be a pipe. Errors say `what` it is, since a secret is easily given in place of its path.
absl::StatusOr<std::string> ReadSmallFile(const std::string& path, const std::string& what) {
  const Fd fd(open(TypedPath(path).c_str(), O_RDONLY | O_CLOEXEC));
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
  std::string token = Trimmed(text);
  if (token.empty()) return InvalidError(what, " is empty");
  if (token.size() > kMaxTokenBytes ||
      !std::all_of(token.begin(), token.end(), absl::ascii_isgraph)) {
    return InvalidError(what, " must be one word of at most ", kMaxTokenBytes,
                        " ASCII characters, and a file must be saved as UTF-8");
  }
  return token;
}

// OpenSSL would pass over a block that is indented, or that follows a byte-order mark in the middle
// of files that were joined.
absl::StatusOr<std::string> ReadPem(const std::string& path, const std::string& what) {
  EMA_ASSIGN_OR_RETURN(const std::string text, ReadSmallFile(path, what));
  std::string pem;
  for (const absl::string_view line :
       absl::StrSplit(text, absl::ByAnyChar("\r\n"), absl::SkipEmpty())) {
    absl::StrAppend(&pem, Trimmed(line), "\n");
  }
  return pem;
}

std::array<unsigned char, SHA256_DIGEST_LENGTH> DigestOf(absl::string_view text) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  if (SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(), digest.data()) ==
      nullptr) {
    std::abort();  // Or else every token would be the same.
  }
  return digest;
}

std::shared_ptr<BIO> InputOf(const std::string& pem) {
  return {BIO_new_mem_buf(pem.data(), static_cast<int>(pem.size())), BIO_free};
}

int NoPassphrase(char* /*buffer*/, int /*size*/, int /*writing*/, void* /*data*/) { return -1; }

// The first object of its kind in `pem`, or null. It never asks for a passphrase.
template <class Object>
std::shared_ptr<Object> Parse(const std::string& pem,
                              Object* (*parse)(BIO*, Object**, pem_password_cb*, void*),
                              void (*release)(Object*)) {
  std::shared_ptr<Object> object(parse(InputOf(pem).get(), nullptr, NoPassphrase, nullptr),
                                 release);
  ERR_clear_error();
  return object;
}

// When each of the certificates expires, the earliest first.
std::vector<std::time_t> ExpiryTimes(const std::string& pem) {
  const std::shared_ptr<BIO> input = InputOf(pem);
  std::vector<std::time_t> times;
  while (const std::shared_ptr<X509> certificate{
      PEM_read_bio_X509(input.get(), nullptr, NoPassphrase, nullptr), X509_free}) {
    std::tm end{};
    if (ASN1_TIME_to_tm(X509_get0_notAfter(certificate.get()), &end) == 1) {
      times.push_back(timegm(&end));
    }
  }
  ERR_clear_error();
  std::ranges::sort(times);
  return times;
}

std::string ExpiryWarning(std::time_t end, const std::string& what) {
  const double left = std::difftime(end, std::time(nullptr));
  if (left > kExpiryNoticeSeconds) return "";
  std::tm parts{};
  std::array<char, 64> date{};
  std::strftime(date.data(), date.size(), "%Y-%m-%d %H:%M UTC", gmtime_r(&end, &parts));
  if (left < 0) return absl::StrCat(what, " expired on ", date.data(), "; renew it");
  return absl::StrCat(what, " expires in ", TimeText(left), ", on ", date.data(), "; renew it");
}

}  // namespace

std::string GivenOrVariable(const std::string& given, const std::string& variable) {
  return given.empty() ? Variable(variable) : given;
}

absl::StatusOr<std::string> FindToken(const std::string& given, const std::string& file,
                                      const std::string& variable) {
  if (!given.empty()) return CheckedToken(given, "the token");
  if (const std::string path = GivenOrVariable(file, variable + "_FILE"); !path.empty()) {
    const std::string what = file.empty() ? "the file in $" + variable + "_FILE" : "the token file";
    EMA_ASSIGN_OR_RETURN(const std::string text, ReadSmallFile(path, what));
    return CheckedToken(text, what);
  }
  std::string text = Variable(variable);
  if (text.empty()) return text;
  return CheckedToken(text, "$" + variable);
}

bool IsSameToken(absl::string_view a, absl::string_view b) {
  return CRYPTO_memcmp(DigestOf(a).data(), DigestOf(b).data(), SHA256_DIGEST_LENGTH) == 0;
}

absl::StatusOr<std::string> ReadCertificates(const std::string& path) {
  EMA_ASSIGN_OR_RETURN(std::string pem, ReadPem(path, "the certificate " + Quoted(path)));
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
  EMA_ASSIGN_OR_RETURN(identity.key, ReadPem(key_file, "the TLS key's file"));
  const auto key = Parse(identity.key, PEM_read_bio_PrivateKey, EVP_PKEY_free);
  if (!key) return InvalidError(Quoted(key_file), " holds no PEM key without a passphrase");
  const auto certificate = Parse(identity.certificates, PEM_read_bio_X509, X509_free);
  if (X509_check_private_key(certificate.get(), key.get()) == 1) return identity;
  ERR_clear_error();
  return InvalidError(Quoted(key_file), " is not the key of ", Quoted(certificate_file));
}

std::string ChainExpiry(const std::string& pem, const std::string& what) {
  const std::vector<std::time_t> times = ExpiryTimes(pem);
  return times.empty() ? "" : ExpiryWarning(times.front(), what);
}

std::string AuthoritiesExpiry(const std::string& pem, const std::string& what) {
  const std::vector<std::time_t> times = ExpiryTimes(pem);
  return times.empty() ? "" : ExpiryWarning(times.back(), what);
}

bool StaysOnMachine(const Address& address) {
  in_addr number{};
  return address.is_local() || address.host == "localhost" || address.host == "[::1]" ||
         (inet_pton(AF_INET, address.host.c_str(), &number) == 1 &&
          ntohl(number.s_addr) >> 24 == IN_LOOPBACKNET);
}

}  // namespace ema
