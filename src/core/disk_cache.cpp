#include "core/disk_cache.h"

#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "core/key.h"
#include "core/text.h"
#include "rabbet/device.h"

namespace rabbet::detail::disk_cache {
namespace {

namespace fs = std::filesystem;

constexpr std::uintmax_t largest_entry = 256 << 20;

fs::path root() {
  if (const char* chosen = std::getenv("RABBET_CACHE_DIR")) return chosen;
  if (const char* caches = std::getenv("XDG_CACHE_HOME"); caches != nullptr && *caches != 0) {
    return fs::path(caches) / "rabbet";
  }
  const char* home = std::getenv("HOME");
  return home != nullptr ? fs::path(home) / ".cache" / "rabbet" : fs::path();
}

/// An entry's first line. It ties the value to its key and to this release, and shows any damage.
std::string stamp(std::string_view key, std::string_view value) {
  return cat("rabbet ", version(), ' ', digest(key), ' ', digest(value), '\n');
}

/// A file that goes with its scope, unless it was renamed.
struct Draft {
  fs::path path;
  ~Draft() {
    std::error_code ignored;
    fs::remove(path, ignored);
  }
};

}  // namespace

std::optional<std::string> load(std::string_view section, std::string_view key) {
  const fs::path folder = root();
  if (folder.empty()) return std::nullopt;
  const fs::path path = folder / section / digest(key);
  std::error_code error;
  const std::uintmax_t size = fs::file_size(path, error);
  if (error || size > largest_entry) return std::nullopt;
  std::string content(size, '\0');
  if (!std::ifstream(path, std::ios::binary).read(content.data(), static_cast<std::streamsize>(size)))
    return std::nullopt;
  std::string value = content.substr(content.find('\n') + 1);
  if (!content.starts_with(stamp(key, value))) return std::nullopt;
  return value;
}

void store(std::string_view section, std::string_view key, std::string_view value) {
  const fs::path folder = root();
  if (folder.empty()) return;
  std::error_code ignored;
  // Backups skip a folder with this tag, so one that the user made does not get it.
  if (fs::create_directories(folder, ignored)) {
    std::ofstream(folder / "CACHEDIR.TAG") << "Signature: 8a477f597d28d172789f06886806bc55\n"
                                              "# Rabbet's tuning cache. It is safe to delete at any time.\n";
  }
  fs::create_directory(folder / section, ignored);
  // A rename is atomic, so other processes see a whole entry or none.
  static std::atomic<unsigned> count = 0;
  const std::string name = digest(key);
  const Draft draft{folder / section / cat(name, '.', getpid(), '.', count++)};
  std::ofstream file(draft.path, std::ios::binary);
  file << stamp(key, value) << value;
  file.close();
  if (file) fs::rename(draft.path, folder / section / name, ignored);
}

}  // namespace rabbet::detail::disk_cache
