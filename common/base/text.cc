#include "common/base/text.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <utility>

#include "absl/strings/str_format.h"

namespace ema {
namespace {

// The joiners U+200C and U+200D are not here, since some scripts need them.
constexpr std::array<std::pair<uint32_t, uint32_t>, 9> kEscaped = {{
    {0x00, 0x1F},        // Controls.
    {0x7F, 0x9F},        // More controls.
    {0x61C, 0x61C},      // The Arabic letter mark.
    {0x200B, 0x200B},    // The zero-width space.
    {0x200E, 0x200F},    // Marks of direction.
    {0x2028, 0x202E},    // Line separators, embeddings and overrides.
    {0x2060, 0x206F},    // Invisible operators and isolates.
    {0xFEFF, 0xFEFF},    // The byte order mark.
    {0xE0000, 0xE007F},  // Tags.
}};

struct Character {
  uint32_t code = 0;
  size_t bytes = 0;  // 0 if the text does not begin with UTF-8.
};

Character FirstOf(absl::string_view text) {
  constexpr std::array<uint32_t, 5> kLeast = {0, 0, 0x80, 0x800, 0x10000};
  const auto lead = static_cast<uint8_t>(text.front());
  const size_t bytes = std::countl_one(lead);
  if (bytes == 0) return {lead, 1};
  if (bytes == 1 || bytes > 4 || bytes > text.size()) return {};
  uint32_t code = lead & (0x7F >> bytes);
  for (size_t i = 1; i < bytes; ++i) {
    if ((text[i] & 0xC0) != 0x80) return {};
    code = code << 6 | (text[i] & 0x3F);
  }
  if (code < kLeast[bytes] || code > 0x10FFFF || (code >= 0xD800 && code <= 0xDFFF)) return {};
  return {code, bytes};
}

}  // namespace

bool IsUtf8(absl::string_view text) {
  while (!text.empty()) {
    const size_t bytes = FirstOf(text).bytes;
    if (bytes == 0) return false;
    text.remove_prefix(bytes);
  }
  return true;
}

std::string Printable(absl::string_view text) {
  std::string shown;
  while (!text.empty()) {
    const Character first = FirstOf(text);
    const auto covers = [&](auto range) {
      return first.code >= range.first && first.code <= range.second;
    };
    if (first.bytes > 0 && std::none_of(kEscaped.begin(), kEscaped.end(), covers)) {
      shown.append(text.data(), first.bytes);
    } else if (first.bytes <= 1) {
      absl::StrAppendFormat(&shown, "\\x%02x", static_cast<uint8_t>(text.front()));
    } else if (first.bytes < 4) {
      absl::StrAppendFormat(&shown, "\\u%04x", first.code);
    } else {
      absl::StrAppendFormat(&shown, "\\U%08x", first.code);
    }
    text.remove_prefix(std::max<size_t>(first.bytes, 1));
  }
  return shown;
}

}  // namespace ema
