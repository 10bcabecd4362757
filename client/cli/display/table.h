// Text for people to read.

#ifndef EMA_CLIENT_CLI_DISPLAY_TABLE_H_
#define EMA_CLIENT_CLI_DISPLAY_TABLE_H_

#include <cstdint>
#include <string>
#include <vector>

#include "common/protocol/stats.h"

namespace ema {

// One line for each row, with its cells lined up and printable. All rows have as many.
std::string Columns(std::vector<std::vector<std::string>> rows);

// As in "1.5 MiB".
std::string BytesText(int64_t bytes);

// One line for each model.
std::string ListText(const std::vector<ModelStats>& models);

// Everything about one model, with one line for each track.
std::string StatsText(const ModelStats& model);

}  // namespace ema

#endif  // EMA_CLIENT_CLI_DISPLAY_TABLE_H_
