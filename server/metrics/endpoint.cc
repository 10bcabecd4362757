#include "server/metrics/endpoint.h"

#include <netdb.h>
#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/base/status.h"

namespace ema {
namespace {

// Past this the oldest connection makes way, so clients that stall cannot shut out a scrape.
constexpr size_t kMostConnections = 16;
constexpr size_t kMaxRequestBytes = 16 << 10;

absl::StatusOr<Fd> Listen(absl::string_view host, const std::string& port) {
  const std::string bare(absl::StripSuffix(absl::StripPrefix(host, "["), "]"));
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (const int error = getaddrinfo(bare.c_str(), port.c_str(), &hints, &first); error != 0) {
    return InvalidError(gai_strerror(error));
  }
  const std::shared_ptr<addrinfo> owner(first, freeaddrinfo);
  // Of a name such as localhost, scrapers are surest to try the IPv4 address.
  const addrinfo* chosen = first;
  while (chosen != nullptr && chosen->ai_family != AF_INET) chosen = chosen->ai_next;
  if (chosen == nullptr) chosen = first;
  Fd listener(socket(chosen->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  const int yes = 1;
  if (!listener.valid() ||
      setsockopt(listener.get(), SOL_SOCKET, SO_REUSEADDR, &yes, sizeof(yes)) != 0 ||
      bind(listener.get(), chosen->ai_addr, chosen->ai_addrlen) != 0 ||
      listen(listener.get(), SOMAXCONN) != 0) {
    return InvalidError(ErrnoError("cannot listen").message());
  }
  return listener;
}

std::string PortOf(const Fd& socket) {
  sockaddr_storage storage{};
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof(storage);
  std::array<char, NI_MAXSERV> port{};
  getsockname(socket.get(), address, &size);
  getnameinfo(address, size, nullptr, 0, port.data(), port.size(), NI_NUMERICSERV);
  return port.data();
}

std::string Response(const char* status, const std::string& body, bool with_body = true) {
  return absl::StrCat("HTTP/1.1 ", status,
                      "\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
                      "Allow: GET, HEAD\r\nConnection: close\r\nContent-Length: ",
                      body.size(), "\r\n\r\n", with_body ? body : "");
}

}  // namespace

struct MetricsEndpoint::Scrape {
  Fd socket;
  std::string request;
  std::string response;  // Empty until the request is whole.
  size_t sent = 0;
};

absl::StatusOr<std::unique_ptr<MetricsEndpoint>> MetricsEndpoint::Start(
    const std::string& address, std::function<std::string()> text) {
  const size_t colon = address.rfind(':');
  const std::string host = address.substr(0, colon);
  absl::StatusOr<Fd> listener = Listen(host, address.substr(colon + 1));
  EMA_RETURN_IF_ERROR(WithContext(listener.status(), "--metrics-listen " + address));
  std::string bound = absl::StrCat(host, ":", PortOf(*listener));
  return std::unique_ptr<MetricsEndpoint>(
      new MetricsEndpoint(*std::move(listener), std::move(bound), std::move(text)));
}

MetricsEndpoint::MetricsEndpoint(Fd listener, std::string address,
                                 std::function<std::string()> text)
    : listener_(std::move(listener)),
      address_(std::move(address)),
      text_(std::move(text)),
      thread_([this] { Serve(); }) {}

MetricsEndpoint::~MetricsEndpoint() {
  shutdown(listener_.get(), SHUT_RDWR);
  thread_.join();
}

void MetricsEndpoint::Serve() const {
  std::vector<Scrape> scrapes;  // The oldest first.
  while (true) {
    std::vector<pollfd> polled;
    polled.reserve(scrapes.size() + 1);
    for (const Scrape& scrape : scrapes) {
      polled.push_back({scrape.socket.get(), POLLIN});
      if (!scrape.response.empty()) polled.back().events = POLLOUT;
    }
    polled.push_back({listener_.get(), POLLIN});
    if (poll(polled.data(), polled.size(), -1) < 0) continue;
    for (size_t i = scrapes.size(); i-- > 0;) {
      if (polled[i].revents != 0 && !Advance(scrapes[i])) scrapes.erase(scrapes.begin() + i);
    }
    if (polled.back().revents == 0) continue;
    const int accepted = accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (accepted >= 0) {
      if (scrapes.size() == kMostConnections) scrapes.erase(scrapes.begin());
      scrapes.push_back({Fd(accepted)});
    } else if (errno == EINVAL || (polled.back().revents & POLLHUP) != 0) {
      return;  // The listener is shut down.
    }
  }
}

bool MetricsEndpoint::Advance(Scrape& scrape) const {
  auto& [socket, request, response, sent] = scrape;
  if (response.empty()) {
    std::array<char, 4096> block{};
    const ssize_t count = recv(socket.get(), block.data(), block.size(), 0);
    if (count <= 0) return count < 0 && errno == EAGAIN;
    request.append(block.data(), count);
    if (absl::StrContains(request, "\r\n\r\n")) response = Answer(request);
    return request.size() <= kMaxRequestBytes;
  }
  const ssize_t count =
      send(socket.get(), response.data() + sent, response.size() - sent, MSG_NOSIGNAL);
  if (count < 0) return errno == EAGAIN;
  sent += count;
  return sent < response.size();
}

std::string MetricsEndpoint::Answer(const std::string& request) const {
  const std::pair<std::string, std::string> words = absl::StrSplit(request, absl::ByAnyChar(" ?"));
  const auto& [method, path] = words;
  const bool is_get = method == "GET";
  if (!is_get && method != "HEAD") return Response("405 Method Not Allowed", "only GET\n");
  if (path != "/metrics") return Response("404 Not Found", "see /metrics\n", is_get);
  return Response("200 OK", text_(), is_get);
}

}  // namespace ema
