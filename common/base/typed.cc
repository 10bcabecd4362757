#include "common/base/typed.h"

#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"

namespace ema {
namespace {

constexpr absl::string_view kByteOrderMark = "\xEF\xBB\xBF";

absl::string_view WithoutLineEnd(absl::string_view text) {
  return absl::StripSuffix(absl::StripSuffix(text, "\n"), "\r");
}

}  // namespace

std::string Trimmed(absl::string_view text) {
  return std::string(absl::StripAsciiWhitespace(absl::StripPrefix(text, kByteOrderMark)));
}

std::string Keyword(absl::string_view text) { return absl::AsciiStrToLower(Trimmed(text)); }

std::string TypedDevice(absl::string_view text) {
  std::string name = Keyword(text);
  if (name.starts_with("gpu-")) name.replace(0, 3, "GPU");
  if (name.starts_with("mig-")) name.replace(0, 3, "MIG");
  return name;
}

std::string TypedPath(absl::string_view text) {
  std::string path(WithoutLineEnd(absl::StripPrefix(text, kByteOrderMark)));
  const std::string home = Variable("HOME");
  if (path.starts_with("~/") && !home.empty()) path.replace(0, 1, home);
  return path;
}

std::string Variable(const std::string& name) {
  const char* value = std::getenv(name.c_str());
  return value == nullptr ? "" : Trimmed(value);
}

std::vector<std::string> ReversedArguments(int argc, char** argv) {
  std::vector<std::string> words;
  for (int i = argc - 1; i > 0; --i) {
    // A space before the line's end makes a word of that.
    if (absl::string_view(argv[i]) != "\r") words.emplace_back(WithoutLineEnd(argv[i]));
  }
  return words;
}

}  // namespace ema
