#include "backends/cuda/runtime/library.h"

#include <dlfcn.h>

#include <algorithm>

#include "core/text.h"

namespace rabbet::detail::cuda {
namespace {

void* open(const std::string& path) { return dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL); }

void* open_under_roots(const std::string& soname) {
  for (std::string_view roots = RABBET_CUDA_ROOTS; !roots.empty();) {
    const std::string_view root = roots.substr(0, roots.find(':'));
    roots.remove_prefix(std::min(roots.size(), root.size() + 1));
    for (const char* folder : {"/lib64/", "/lib/"}) {
      if (void* handle = open(cat(root, folder, soname))) return handle;
    }
  }
  return nullptr;
}

}  // namespace

Library::Library(std::string soname, const std::vector<std::string>& needs)
    : soname_(std::move(soname)), handle_(open(soname_)) {
  if (handle_ != nullptr) return;
  failure_ = dlerror();
  for (const std::string& need : needs) {
    if (open(need) == nullptr) open_under_roots(need);
  }
  handle_ = open_under_roots(soname_);
}

void* Library::symbol(const char* name) const {
  if (handle_ == nullptr) fail(failure_);
  void* address = dlsym(handle_, name);
  if (address == nullptr) fail(soname_, " is too old: it has no ", name);
  return address;
}

}  // namespace rabbet::detail::cuda
