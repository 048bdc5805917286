// Building messages without the weight of iostreams.
#pragma once

#include <string>
#include <string_view>
#include <type_traits>

#include "rabbet/error.h"
#include "rabbet/shape.h"

namespace rabbet::detail {

std::string format_number(double value);
/// "1.5 MiB".
std::string format_bytes(std::size_t bytes);

template <class T>
void append_text(std::string& text, const T& part) {
  if constexpr (std::is_convertible_v<T, std::string_view> || std::is_same_v<T, char>) {
    text += part;
  } else if constexpr (std::is_integral_v<T>) {
    text += std::to_string(part);
  } else if constexpr (std::is_floating_point_v<T>) {
    text += format_number(part);
  } else {
    text += to_string(part);
  }
}

/// Joins strings, numbers, dtypes, shapes and specs.
template <class... Parts>
std::string cat(const Parts&... parts) {
  std::string text;
  (append_text(text, parts), ...);
  return text;
}

template <class Range>
std::string join(const Range& parts, std::string_view separator) {
  std::string text;
  std::string_view gap;
  for (const auto& part : parts) {
    text += gap;
    append_text(text, part);
    gap = separator;
  }
  return text;
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  throw Error(cat(parts...));
}

}  // namespace rabbet::detail
