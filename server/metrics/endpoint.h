// Answers GET /metrics over HTTP. Not prometheus-cpp's Exposer, which adds series of its own under
// another prefix and in microseconds, and whose threads a few idle clients can take.

#ifndef EMA_SERVER_METRICS_ENDPOINT_H_
#define EMA_SERVER_METRICS_ENDPOINT_H_

#include <functional>
#include <memory>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "common/os/memfd.h"

namespace ema {

// One thread, which sleeps between scrapes and never waits for any one client.
class MetricsEndpoint {
 public:
  // `address` is a valid HOST:PORT. `text` is called on that thread, for each scrape.
  static absl::StatusOr<std::unique_ptr<MetricsEndpoint>> Start(const std::string& address,
                                                                std::function<std::string()> text);
  ~MetricsEndpoint();

  // With the port that was chosen, if port 0 was asked for.
  const std::string& address() const { return address_; }

 private:
  struct Scrape;

  MetricsEndpoint(Fd listener, std::string address, std::function<std::string()> text);

  void Serve() const;
  // Reads or writes what can be without waiting. False once the connection is done with.
  bool Advance(Scrape& scrape) const;
  std::string Answer(const std::string& request) const;

  const Fd listener_;
  const std::string address_;
  const std::function<std::string()> text_;
  std::thread thread_;
};

}  // namespace ema

#endif  // EMA_SERVER_METRICS_ENDPOINT_H_
