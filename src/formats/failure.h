// How the readers say what went wrong, and where.
#pragma once

#include <new>
#include <string>
#include <string_view>
#include <type_traits>

#include "api/program.h"
#include "rabbet/error.h"

namespace rabbet::detail::formats {

/// Text and whole numbers, end to end.
template <class... Parts>
std::string text(const Parts&... parts) {
  std::string result;
  const auto append = [&]<class Part>(const Part& part) {
    if constexpr (std::is_integral_v<Part>) {
      result += std::to_string(part);
    } else {
      result += std::string_view(part);
    }
  };
  (append(parts), ...);
  return result;
}

template <class... Parts>
[[noreturn, gnu::cold]] void fail(const Parts&... parts) {
  throw Error(text(parts...));
}

/// Runs `work`, and puts `place` in front of the message of any error. The error keeps its type.
template <class Work>
auto within(std::string_view place, Work work) {
  try {
    return work();
  } catch (const OutOfMemory& error) {
    throw OutOfMemory(text(place, ": ", error.what()));
  } catch (const NeedsValues& error) {
    throw NeedsValues(text(place, ": ", error.what()), error.arguments);
  } catch (const Error& error) {
    fail(place, ": ", error.what());
  } catch (const std::bad_alloc&) {
    throw OutOfMemory(text(place, ": out of host memory"));
  }
}

}  // namespace rabbet::detail::formats
