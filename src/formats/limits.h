// Refusals of what is past a ReadLimits. Each names the field, and the command's flag that raises it.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>

#include "formats/failure.h"

namespace rabbet::detail::formats {

/// `excess` ends in the limit's value and unit: "has more than 9 nodes".
template <class... Parts>
[[noreturn]] void fail_past_limit(std::string_view field, const Parts&... excess) {
  std::string flag(field);
  std::ranges::replace(flag, '_', '-');
  fail(excess..., ", which is the limit (", field, "); raise it in ReadLimits, or with --", flag);
}

}  // namespace rabbet::detail::formats
