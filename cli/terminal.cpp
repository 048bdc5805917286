#include "terminal.h"

#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <mutex>
#include <set>

namespace rabbet::cli {
namespace {

constexpr std::string_view erase_line = "\r\033[K";
std::atomic<bool> progress_shown = false;

void write_error(const std::string& text) { std::fputs(text.c_str(), stderr); }

}  // namespace

std::string printable(std::string_view text) {
  std::string result;
  for (const char character : text) {
    const auto code = static_cast<unsigned char>(character);
    const bool control = (code < ' ' && code != '\n' && code != '\t') || code == 0x7f;
    result += control ? fmt::format("\\x{:02x}", code) : std::string(1, character);
  }
  return result;
}

std::string in_units(std::size_t bytes) {
  const auto amount = static_cast<double>(bytes);
  if (amount >= 1e9) return fmt::format("{:.1f} GB", amount / 1e9);
  if (amount >= 1e6) return fmt::format("{:.1f} MB", amount / 1e6);
  return amount >= 1e3 ? fmt::format("{:.1f} kB", amount / 1e3) : fmt::format("{} B", bytes);
}

void print_error(std::string_view message) {
  clear_progress();
  std::fflush(stdout);
  write_error(fmt::format("rabbet: {}\n", printable(message)));
}

void print_warning(const std::string& message) {
  static std::mutex mutex;
  static std::set<std::string> printed;
  const std::scoped_lock lock(mutex);
  if (printed.insert(message).second) print_error("warning: " + message);
}

void show_progress(std::string_view activity, std::size_t done, std::size_t total) {
  if (::isatty(STDERR_FILENO) == 0) return;
  if (done >= total) return clear_progress();
  constexpr std::size_t width = 24;
  write_error(fmt::format("{}{} [{:<{}}] {}/{}", erase_line, activity, std::string(width * done / total, '#'), width,
                          done, total));
  progress_shown = true;
}

void clear_progress() {
  if (progress_shown.exchange(false)) write_error(std::string(erase_line));
}

}  // namespace rabbet::cli
