#include "listing.h"

#include <algorithm>
#include <cctype>
#include <filesystem>

#include "terminal.h"

namespace rabbet::cli {
namespace {

namespace fs = std::filesystem;

/// Links are followed, unless they lead back to a folder in `above`.
void walk(const fs::path& root, const fs::path& below, std::vector<fs::path> above, Listing& listing) {
  const fs::path folder = below.empty() ? root : root / below;
  std::error_code error;
  std::error_code ignored;
  const auto is_this_folder = [&](const fs::path& other) { return fs::equivalent(folder, other, ignored); };
  if (std::ranges::any_of(above, is_this_folder)) return;
  above.push_back(folder);

  for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    const fs::path name = entry->path().filename();
    if (name.native().starts_with('.')) continue;
    const std::string extension = extension_of(name);
    if (entry->is_directory(ignored)) {
      walk(root, below / name, above, listing);
    } else if (extension == ".jpg" || extension == ".jpeg" || extension == ".png" || extension == ".npy") {
      listing.files.push_back({below / name});
    } else {
      ++listing.skipped;
    }
  }
  if (!error) return;
  if (below.empty()) fail("{}: cannot read the folder: {}", root.native(), error.message());
  listing.files.push_back({below, "cannot read the folder: " + error.message()});
}

}  // namespace

Listing::Listing(const std::string& folder) {
  walk(folder, {}, {}, *this);
  if (files.empty()) fail("{}: is a folder with no .jpg, .jpeg, .png or .npy file in it", folder);
  std::ranges::sort(files, {}, &File::name);
}

std::string extension_of(const std::string& path) {
  std::string extension = fs::path(path).extension();
  std::ranges::transform(extension, extension.begin(), [](unsigned char letter) { return std::tolower(letter); });
  return extension;
}

}  // namespace rabbet::cli
