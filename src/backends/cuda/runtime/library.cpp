#include "backends/cuda/runtime/library.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "core/text.h"

namespace rabbet::detail::cuda {
namespace {

void* open(const std::string& path, int flags = 0) { return dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL | flags); }

/// `roots` are prefixes, with colons between them. Empty if none has the library.
std::string path_under(std::string_view roots, const std::string& soname) {
  while (!roots.empty()) {
    const std::string_view root = roots.substr(0, roots.find(':'));
    roots.remove_prefix(std::min(roots.size(), root.size() + 1));
    for (const char* folder : {"/lib64/", "/lib/"}) {
      std::string path = cat(root, folder, soname);
      if (!root.empty() && access(path.c_str(), F_OK) == 0) return path;
    }
  }
  return {};
}

void* open_under(std::string_view roots, const std::string& soname, const std::vector<std::string>& needs = {}) {
  if (void* loaded = open(soname, RTLD_NOLOAD)) return loaded;  // two copies of one library would clash
  const std::string path = path_under(roots, soname);
  if (path.empty()) return nullptr;
  for (const std::string& need : needs) open_under(roots, need);
  return open(path);
}

}  // namespace

Library::Library(std::string soname, const std::vector<std::string>& needs) : soname_(std::move(soname)) {
  const char* chosen = secure_getenv("RABBET_CUDA_ROOTS");
  handle_ = open_under(chosen != nullptr ? chosen : "", soname_, needs);
  if (handle_ == nullptr) handle_ = open(soname_);
  if (handle_ != nullptr) return;
  failure_ = dlerror();
  handle_ = open_under(RABBET_CUDA_ROOTS, soname_, needs);
}

void* Library::symbol(const char* name) const {
  if (handle_ == nullptr) fail(failure_);
  void* address = dlsym(handle_, name);
  if (address == nullptr) fail(soname_, " is too old: it has no ", name);
  return address;
}

}  // namespace rabbet::detail::cuda
