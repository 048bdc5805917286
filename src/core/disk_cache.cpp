#include "core/disk_cache.h"

#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <charconv>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <vector>

#include "atomic_file.h"
#include "core/key.h"
#include "core/shapes.h"
#include "core/text.h"
#include "rabbet/device.h"

namespace rabbet::detail::disk_cache {
namespace {

namespace fs = std::filesystem;

constexpr std::uintmax_t largest_entry = 256 << 20;
constexpr std::uintmax_t block_bytes = 4096;
constexpr std::array section_names{"kernels", "tuning"};

fs::path root() {
  if (const char* chosen = std::getenv("RABBET_CACHE_DIR")) return chosen;
  if (const char* caches = std::getenv("XDG_CACHE_HOME"); caches != nullptr && *caches != 0)
    return fs::path(caches) / "rabbet";
  const char* home = std::getenv("HOME");
  return home != nullptr ? fs::path(home) / ".cache" / "rabbet" : fs::path();
}

std::uintmax_t limit() {
  const char* setting = std::getenv("RABBET_CACHE_LIMIT_MB");
  const std::string_view text = setting != nullptr && *setting != 0 ? setting : "1024";
  std::uint32_t megabytes = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), megabytes);
  if (error != std::errc() || end != text.end()) fail("RABBET_CACHE_LIMIT_MB is '", text, "', not a whole number");
  return std::uintmax_t{megabytes} << 20;
}

/// Drops the entries that were used least recently. The folder may be one of the user's, so other files are left alone.
void shrink(const fs::path& folder, std::uintmax_t most_bytes) {
  std::vector<std::tuple<std::int64_t, std::uintmax_t, fs::path>> entries;
  std::uintmax_t total = 0;
  std::error_code error;
  for (const char* section : section_names) {
    for (fs::directory_iterator at(folder / section, error); at != fs::directory_iterator(); at.increment(error)) {
      const std::string name = at->path().filename();
      struct stat status{};
      const bool is_entry = name.size() == 32 && name.find_first_not_of("0123456789abcdef") == name.npos;
      if ((!is_entry && !name.starts_with(AtomicFile::draft_prefix)) || ::lstat(at->path().c_str(), &status) != 0)
        continue;
      const std::uintmax_t bytes = round_up<std::uintmax_t>(status.st_size, block_bytes);
      entries.emplace_back(status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec, bytes, at->path());
      total += bytes;
    }
  }
  std::ranges::sort(entries);
  for (const auto& [used, bytes, path] : entries) {
    if (total <= most_bytes) break;
    fs::remove(path, error);
    total -= bytes;
  }
}

/// An entry's first line. It ties the value to its key and to this release, and shows any damage.
std::string stamp(std::string_view key, std::string_view value) {
  return cat("rabbet ", version(), ' ', digest(key), ' ', digest(value), '\n');
}

const char* name_of(Section section) { return section_names.at(static_cast<size_t>(section)); }

}  // namespace

std::optional<std::string> load(Section section, std::string_view key) {
  const fs::path folder = root();
  if (folder.empty()) return std::nullopt;
  const fs::path path = folder / name_of(section) / digest(key);
  std::error_code error;
  const std::uintmax_t size = fs::file_size(path, error);
  if (error || size > largest_entry) return std::nullopt;
  std::string content(size, '\0');
  if (!std::ifstream(path, std::ios::binary).read(content.data(), static_cast<std::streamsize>(size)))
    return std::nullopt;
  std::string value = content.substr(content.find('\n') + 1);
  if (!content.starts_with(stamp(key, value))) return std::nullopt;
  fs::last_write_time(path, fs::file_time_type::clock::now(), error);  // many mounts keep no access time
  return value;
}

void store(Section section, std::string_view key, std::string_view value) {
  const fs::path folder = root();
  if (folder.empty()) return;
  const std::uintmax_t most_bytes = limit();
  std::error_code ignored;
  // Backups skip a folder with this tag, so one that the user made does not get it.
  if (fs::create_directories(folder, ignored)) {
    std::ofstream(folder / "CACHEDIR.TAG") << "Signature: 8a477f597d28d172789f06886806bc55\n"
                                              "# Rabbet's tuning cache. It is safe to delete at any time.\n";
  }
  const fs::path path = folder / name_of(section) / digest(key);
  fs::create_directory(path.parent_path(), ignored);
  const std::string head = stamp(key, value);
  try {
    AtomicFile file(path);
    file.write(head);
    file.write(value);
    file.commit(false);
  } catch (const Error&) {
    // Rabbet works without its cache.
  }
  // Listing the folder is slow, so a process does it at its first store, and makes room for many more.
  static std::atomic<std::int64_t> room = 0;
  const auto slack = static_cast<std::int64_t>(most_bytes / 16);
  const auto bytes = static_cast<std::int64_t>(round_up(head.size() + value.size(), block_bytes));
  if (room > slack || room.fetch_sub(bytes) < bytes) {
    room = slack;
    shrink(folder, most_bytes - slack);
  }
}

}  // namespace rabbet::detail::disk_cache
