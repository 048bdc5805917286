#pragma once

#include <memory>
#include <string>
#include <vector>

namespace rabbet::detail::cuda {

/// One of NVIDIA's shared libraries. It is never unloaded.
class Library {
 public:
  /// Takes a copy that is loaded already. Otherwise it looks under $RABBET_CUDA_ROOTS, where the system does, and
  /// beside the headers that Rabbet was built with. `needs` are libraries that it loads by name itself, and would not
  /// find there.
  explicit Library(std::string soname, const std::vector<std::string>& needs = {});

  /// Throws, with the reason, if the library or the symbol is missing.
  void* symbol(const char* name) const;

 private:
  std::string soname_;
  void* handle_ = nullptr;
  std::string failure_;
};

/// A handle of such a library's, with the function that destroys it.
template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, void (*)(Handle)>;

}  // namespace rabbet::detail::cuda

// NVIDIA's headers rename many functions by macro (cuMemAlloc is cuMemAlloc_v2), so the name is expanded first.
#define RABBET_NAME_OF(function) #function

/// A pointer to a function of `library()`, with the type that its header declares. It is looked up once.
#define RABBET_SYMBOL(library, function)                                                     \
  ([] {                                                                                      \
    static auto* const rabbet_symbol =                                                       \
        reinterpret_cast<decltype(&(function))>(library().symbol(RABBET_NAME_OF(function))); \
    return rabbet_symbol;                                                                    \
  }())

/// Calls it, and hands its status to the `check` for that type.
#define RABBET_CHECKED(library, function, ...) check(RABBET_SYMBOL(library, function)(__VA_ARGS__), #function)
