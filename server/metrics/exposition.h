// The daemon's metrics. They are read from the stats at each scrape, so nothing is counted twice,
// and a model that has gone has none. docs/reference/metrics.md lists them.

#ifndef EMA_SERVER_METRICS_EXPOSITION_H_
#define EMA_SERVER_METRICS_EXPOSITION_H_

#include <string>

#include "server/core/model/registry.h"
#include "server/storage/checkpoint/checkpointer.h"

namespace ema {

// In Prometheus's text format. Any thread may call it.
std::string MetricsText(const Registry& registry, Checkpointer& checkpointer);

}  // namespace ema

#endif  // EMA_SERVER_METRICS_EXPOSITION_H_
