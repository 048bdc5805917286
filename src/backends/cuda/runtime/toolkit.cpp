#include "backends/cuda/runtime/toolkit.h"

#include <algorithm>

#include "backends/cuda/runtime/driver.h"

namespace rabbet::detail::cuda {

const std::vector<int>& toolkit_majors() {
  static const auto* const majors = [] {
    const int driver_major = driver_cuda_version() / 1000;
    std::vector<int> usable;
    for (int major = newest_cuda; major >= oldest_cuda; --major) {
      if (major <= driver_major || driver_major < oldest_cuda) usable.push_back(major);
    }
    std::ranges::stable_sort(usable, {},
                             [](int major) { return Library::distance_to(toolkit_soname("cublasLt", major)); });
    return new std::vector(std::move(usable));
  }();
  return *majors;
}

std::string toolkit_soname(std::string_view name, int major) { return cat("lib", name, ".so.", major); }

const Library* toolkit_library(std::string_view title, const std::function<Library(int major)>& load) {
  std::vector<std::string> failures;
  for (const int major : toolkit_majors()) {
    Library library = load(major);
    failures.push_back(library.failure());
    if (!library.is_loaded() && major != toolkit_majors().back()) continue;
    library.explain_failure(cat(title, " was not found (", join(failures, "; "), "). ", install_advice()));
    return new Library(std::move(library));
  }
  return nullptr;
}

std::string install_advice(int major) {
  if (major == 0) major = toolkit_majors().front();
  return cat("Install the CUDA ", major, " toolkit, or with pip the extra rabbet[", major == 12 ? "cuda12" : "cuda",
             "].");
}

}  // namespace rabbet::detail::cuda
