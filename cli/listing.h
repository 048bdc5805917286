#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace rabbet::cli {

/// The images and .npy files in a folder and those below it, apart from hidden ones.
struct Listing {
  struct File {
    std::string name;   ///< Relative to the folder.
    std::string error;  ///< For a folder below it that could not be read.
  };

  /// Throws if there is none.
  explicit Listing(const std::string& folder);

  std::vector<File> files;  ///< Sorted by name.
  std::size_t skipped = 0;  ///< Files of other kinds.
};

/// In lower case, with its dot.
std::string extension_of(const std::string& path);

}  // namespace rabbet::cli
