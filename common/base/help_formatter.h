// The --help of both programs.

#ifndef EMA_COMMON_BASE_HELP_FORMATTER_H_
#define EMA_COMMON_BASE_HELP_FORMATTER_H_

#include <CLI/CLI.hpp>
#include <string>
#include <utility>

namespace ema {

// Prints a footer as it is written. Newer releases of CLI11 would reflow its examples.
class HelpFormatter : public CLI::Formatter {
 public:
  std::string make_footer(const CLI::App* /*app*/) const override { return ""; }

  std::string make_help(const CLI::App* app, std::string name,
                        CLI::AppFormatMode mode) const override {
    return Formatter::make_help(app, std::move(name), mode) + app->get_footer() + "\n";
  }
};

}  // namespace ema

#endif  // EMA_COMMON_BASE_HELP_FORMATTER_H_
