// How the readers say what went wrong, and where.
#pragma once

#include <fmt/format.h>

#include <new>
#include <string_view>

#include "api/segmented.h"
#include "rabbet/error.h"

namespace rabbet::detail::formats {

template <class... Parts>
[[noreturn, gnu::cold]] void fail(fmt::format_string<const Parts&...> format, const Parts&... parts) {
  throw Error(fmt::format(format, parts...));
}

/// Runs `work`, and puts `place` in front of the message of any error. The error keeps its type.
template <class Work>
auto within(std::string_view place, Work work) {
  try {
    return work();
  } catch (const OutOfMemory& error) {
    throw OutOfMemory(fmt::format("{}: {}", place, error.what()));
  } catch (const NeedsValues& error) {
    throw NeedsValues(fmt::format("{}: {}", place, error.what()), error.arguments);
  } catch (const Error& error) {
    fail("{}: {}", place, error.what());
  } catch (const std::bad_alloc&) {
    throw OutOfMemory(fmt::format("{}: out of host memory", place));
  }
}

}  // namespace rabbet::detail::formats
