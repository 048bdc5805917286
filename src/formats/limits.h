// Refusals of what is past a ReadLimits. Each names the field, and the command's flag that raises it.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>

#include "formats/failure.h"

namespace rabbet::detail::formats {

/// `excess` ends in the limit's value and unit: "has more than 9 nodes".
template <class... Parts>
[[noreturn]] void fail_past_limit(std::string_view field, fmt::format_string<const Parts&...> excess,
                                  const Parts&... parts) {
  std::string flag(field);
  std::ranges::replace(flag, '_', '-');
  fail("{}, which is the limit ({}); raise it in ReadLimits, or with --{}", fmt::format(excess, parts...), field, flag);
}

}  // namespace rabbet::detail::formats
