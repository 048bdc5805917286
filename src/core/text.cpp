#include "core/text.h"

#include <fmt/format.h>

#include <bit>

namespace rabbet::detail {

std::string format_number(double value) { return fmt::format("{:.6g}", value); }

std::string format_bytes(std::size_t bytes) {
  if (bytes < 1024) return cat(bytes, " B");
  const auto unit = (std::bit_width(bytes) - 1) / 10;
  return fmt::format("{:.1f} {}iB", static_cast<double>(bytes) / static_cast<double>(1ULL << 10 * unit),
                     " KMGTPE"[unit]);
}

}  // namespace rabbet::detail
