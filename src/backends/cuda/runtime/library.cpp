#include "backends/cuda/runtime/library.h"

#include <dlfcn.h>
#include <link.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <limits>

#include "core/text.h"

namespace rabbet::detail::cuda {
namespace {

void* open(const std::string& path, int flags = 0) { return dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL | flags); }

std::string_view chosen_roots() {
  const char* roots = secure_getenv("RABBET_CUDA_ROOTS");
  return roots != nullptr ? roots : "";
}

struct Found {
  std::string path;
  std::size_t root = std::numeric_limits<std::size_t>::max();  ///< Counted from 1.
};

/// `roots` are prefixes, with colons between them.
Found find_under(std::string_view roots, const std::string& soname) {
  for (std::size_t count = 1; !roots.empty(); ++count) {
    const std::string_view root = roots.substr(0, roots.find(':'));
    roots.remove_prefix(std::min(roots.size(), root.size() + 1));
    for (const char* folder : {"/lib64/", "/lib/"}) {
      std::string path = cat(root, folder, soname);
      if (!root.empty() && access(path.c_str(), F_OK) == 0) return {std::move(path), count};
    }
  }
  return {};
}

void* open_under(std::string_view roots, const std::string& soname, const std::vector<std::string>& needs = {}) {
  if (void* loaded = open(soname, RTLD_NOLOAD)) return loaded;  // two copies of one library would clash
  const std::string path = find_under(roots, soname).path;
  if (path.empty()) return nullptr;
  for (const std::string& need : needs) open_under(roots, need);
  return open(path);
}

}  // namespace

Library::Library(std::string soname, const std::vector<std::string>& needs) : soname_(std::move(soname)) {
  handle_ = open_under(chosen_roots(), soname_, needs);
  if (handle_ == nullptr) handle_ = open(soname_);
  if (handle_ != nullptr) return;
  failure_ = dlerror();
  handle_ = open_under(RABBET_CUDA_ROOTS, soname_, needs);
}

std::size_t Library::distance_to(const std::string& soname) {
  return open(soname, RTLD_NOLOAD) != nullptr ? 0 : find_under(chosen_roots(), soname).root;
}

void Library::load_sibling(const std::string& soname) const {
  const link_map* own = nullptr;
  if (open(soname, RTLD_NOLOAD) != nullptr || dlinfo(handle_, RTLD_DI_LINKMAP, static_cast<void*>(&own)) != 0) return;
  open(std::filesystem::path(own->l_name).replace_filename(soname));
}

void* Library::symbol(const char* name) const {
  if (handle_ == nullptr) fail(failure_);
  void* address = dlsym(handle_, name);
  if (address == nullptr) fail(soname_, " is too old: it has no ", name);
  return address;
}

}  // namespace rabbet::detail::cuda
