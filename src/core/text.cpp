#include "core/text.h"

#include <array>
#include <charconv>

namespace rabbet::detail {

std::string format_number(double value) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.begin(), text.end(), value, std::chars_format::general, 6).ptr};
}

std::string format_bytes(std::size_t bytes) {
  if (bytes < 1024) return cat(bytes, " B");
  constexpr std::array units{"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  std::size_t unit = 0;
  double value = static_cast<double>(bytes) / 1024;
  while (value >= 1024) {
    value /= 1024;
    ++unit;
  }
  std::array<char, 32> text{};
  char* end = std::to_chars(text.begin(), text.end(), value, std::chars_format::fixed, 1).ptr;
  return cat(std::string_view(text.data(), end), ' ', units.at(unit));
}

}  // namespace rabbet::detail
