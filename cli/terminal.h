// What the program shows to people.
#pragma once

#include <fmt/core.h>

#include <cstddef>
#include <string>
#include <string_view>
#include <utility>

#include "rabbet/error.h"

namespace rabbet::cli {

template <class... Arguments>
[[noreturn]] void fail(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  throw Error(fmt::format(format, std::forward<Arguments>(arguments)...));
}

/// A mistake in the flags that shows only once a command has looked at its files.
struct BadUsage : Error {
  using Error::Error;
};

/// Names come from files, so their control characters are spelled out and cannot act on the terminal.
std::string printable(std::string_view text);
/// "23.4 MB".
std::string in_units(std::size_t bytes);

/// On standard error, as "rabbet: MESSAGE".
void print_error(std::string_view message);
/// Each message once.
void print_warning(const std::string& message);

/// One line on standard error that rewrites itself, and is gone when all is done. Nothing unless that is a terminal.
/// Any thread may call these.
void show_progress(std::string_view activity, std::size_t done, std::size_t total);
inline void show_tuning(std::size_t done, std::size_t total) { show_progress("tuning", done, total); }
void clear_progress();

}  // namespace rabbet::cli
