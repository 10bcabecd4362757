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

// What is wrong with a run, in a few words each. Empty if all is well.
std::vector<std::string> TroubleOf(const ModelStats& model);

// As Columns, with a last one for trouble if there is any. `trouble` has a cell for each row but
// the heading.
std::string ColumnsWithTrouble(std::vector<std::vector<std::string>> rows,
                               const std::vector<std::vector<std::string>>& trouble);

// One line for each model.
std::string ListText(const std::vector<ModelStats>& models);

// Everything about one model, with one line for each track.
std::string StatsText(const ModelStats& model);

}  // namespace ema

#endif  // EMA_CLIENT_CLI_DISPLAY_TABLE_H_
